import pytest

from benchmarks.model_logits import MODEL


def test_a_prompt_keeps_its_text_in_any_batch():
    pytest.importorskip("transformers")
    from examples.generate import generate, load

    try:
        model, tokenizer = load(MODEL)
    except SystemExit as error:
        pytest.skip(str(error))
    prompts, filters = ["Tell a story.", "Hi", "Tell a story."], {"top_p": 0.95, "temperature": 1.2}
    together = generate(model, tokenizer, prompts, [1, 2, 3], 5, **filters)
    assert generate(model, tokenizer, prompts[1:2], [2], 5, **filters) == together[1:2]
    assert together[0] != together[2]
