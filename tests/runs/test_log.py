from mscan.tools.runs.log import TrainingLog, read_log

LOG_TEXT = """\
I0107 01:00:00.000000 7 solver.cpp:218] Iteration 0 (0 iter/s, 0.5s/20 iters), loss = 6.5
I0107 01:00:01.000000 7 solver.cpp:447] Snapshotting to binary proto file snapshots/mscan_iter_20.caffemodel
I0107 01:00:01.000000 7 solver.cpp:330] Iteration 20, Testing net (#0)
I0107 01:00:02.000000 7 solver.cpp:397]     Test net output #0: accuracy = 0.25
Iteration 20, held-out identities: rank-1 = 89.30, mAP = 76.00
Iteration 20 (950 iter/s), loss = 4
Iteration 40 (950 iter/s), loss = 3
Iteration 20 (950 iter/s), loss = 5
"""


def test_log_of_a_resumed_run_keeps_the_later_values(tmp_path):
    (tmp_path / "train.log").write_text(LOG_TEXT)
    expected = TrainingLog({0: 6.5, 20: 5, 40: 3}, {20: 0.25}, {20: 89.3}, {20: 76}, iteration=20)
    assert read_log(tmp_path / "train.log") == expected


def test_status_after_rewinding_shows_the_values_at_that_iteration():
    log = TrainingLog({0: 6.5, 20: 5, 40: 3}, {20: 0.25, 40: 0.5}, {20: 89.3, 40: 90}, {20: 76, 40: 77})
    log.rewind(20)
    assert log.format_status() == "loss 5.000, rank-1 89.3, mAP 76.0"


def test_status_without_held_out_scores_shows_the_accuracy():
    assert TrainingLog({20: 5}, {20: 0.25}).format_status() == "loss 5.000, val. accuracy 25.0%"
