"""A child process works, whatever the parent's other threads were doing when it forked."""

import os

import pytest

from tests import processes

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


def test_forks_during_an_import_a_first_call_a_compile_and_writes():
    code = """
        import os, signal, sys, threading, time, numpy as np, keysift as ks

        def fork(check):
            if (child := os.fork()) == 0:
                signal.alarm(120)
                os._exit(0 if check() else 1)
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)

        def selects():
            return ks.topk([3.0, 9.0, 4.0], 1).indices.tolist() == [1]

        def beside(work, has_begun, check, done=lambda: None):
            (thread := threading.Thread(target=work)).start()
            while not has_begun():
                time.sleep(0.001)
            fork(check)
            done()
            thread.join()

        beside(lambda: __import__("joblib"), lambda: "joblib" in sys.modules, lambda: __import__("joblib").cpu_count())
        beside(lambda: ks.merge([1], [2]), lambda: "numba" in sys.modules, selects)

        from numba.core.compiler_lock import global_compiler_lock
        begun = threading.Event()
        beside(global_compiler_lock(lambda: begun.set() or time.sleep(0.3)), begun.is_set, selects)

        counts, keys, enough = ks.HashMap(), np.arange(200_000), threading.Event()
        def count():
            while not enough.is_set():
                counts.insert(keys, 1, reduce="sum")
        beside(count, lambda: counts.device, lambda: len(set(counts.get(keys).tolist())) == 1, enough.set)
        """
    assert processes.run(code).split() == ["0"] * 4
