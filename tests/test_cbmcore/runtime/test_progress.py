from types import SimpleNamespace

from cbmcore.runtime import progress


def test_a_log_gets_a_line_with_an_eta_at_intervals_and_none_for_quick_work(capsys, monkeypatch):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: clock.now))
    assert list(progress.progress("ab", "Quick", 2)) == ["a", "b"]
    for _ in progress.progress(range(10), "Extracting", 10):
        clock.now += 6
    assert capsys.readouterr().err == "Extracting: 20%, ETA 0:00:48\nExtracting: 70%, ETA 0:00:18\n"
