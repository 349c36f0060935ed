import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from kernelwright.toolchain import locks


@pytest.fixture(autouse=True)
def private_locks(monkeypatch, tmp_path):
    monkeypatch.setattr(locks, "folder", lambda: tmp_path)


def test_sharers_overlap_but_never_one_who_is_alone():
    present, seen, together = [], [], threading.Barrier(4, timeout=30)

    @contextmanager
    def busy(kind):
        present.append(kind)
        seen.append(tuple(present))
        time.sleep(0.02)
        yield
        present.remove(kind)

    def verdict(_):
        with locks.shared("gpu"):
            together.wait()
            for _ in range(3):
                with busy("probing"):
                    pass
                with locks.lock("gpu"), locks.shared("gpu"), locks.lock("gpu"), busy("timing"):
                    assert locks.held() == {"gpu"}
                assert not locks.held()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(verdict, range(4)))
    assert [each for each in seen if "timing" in each] == [("timing",)] * 12


@pytest.mark.parametrize(("courtesy_s", "order"), [(30, ["alone", "shared"]), (0.05, ["shared", "alone"])])
def test_a_newcomer_lets_those_who_wait_go_first_for_a_while(monkeypatch, courtesy_s, order):
    monkeypatch.setattr(locks, "COURTESY_S", courtesy_s)
    served = []

    def take(how, label):
        with how("gpu"):
            served.append(label)

    with ThreadPoolExecutor(2) as pool, locks.shared("gpu"):
        for how, label in ((locks.lock, "alone"), (locks.shared, "shared")):
            pool.submit(take, how, label)
            time.sleep(0.5)
    assert served == order


def test_a_failure_gives_everything_up():
    with pytest.raises(KeyError), locks.shared("gpu"), locks.lock("gpu"):
        raise KeyError
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(lambda: locks.lock("gpu").__enter__()).result(30) is None
