import pytest

from benchmarks.model_logits import MODEL


@pytest.fixture(scope="module")
def loaded():
    pytest.importorskip("transformers")
    from examples.generate import load

    try:
        return load(MODEL)
    except SystemExit as error:
        pytest.skip(str(error))


def test_a_prompt_keeps_its_text_in_any_batch(loaded):
    from examples.generate import generate

    prompts, options = ["Tell a story.", "Hi", "Tell a story."], {"top_p": 0.95, "temperature": 1.2}
    options |= {"penalties": (1.2, 0.1, 0.1), "top_logprobs": 2}
    together, steps = generate(*loaded, prompts, [1, 2, 3], 5, **options)
    assert generate(*loaded, prompts[1:2], [2], 5, **options)[0] == together[1:2]
    assert together[0] != together[2]
    assert all((step.logprobs <= step.top_logprobs[:, 0]).all() for step in steps)


def test_a_model_accepts_its_own_drafts(loaded):
    from examples.speculative import generate

    text, accepted = generate(loaded[0], *loaded, "Once upon a time", 1, 3, 2, top_k=20, temperature=0.8)
    assert text and accepted == [2]
