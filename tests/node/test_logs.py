import logging

from node.logs import RepeatFilter


def test_repeat_filter_limits_equal_messages_per_minute_and_counts_suppressed():
    repeat_filter, lines = RepeatFilter(), []

    def log_message(time_s, message, *arguments):
        record = logging.makeLogRecord({"msg": message, "args": arguments, "created": time_s})
        if repeat_filter.filter(record):
            lines.append(record.getMessage())

    for index in range(3000):
        log_message(index / 100, "%064x.dcm is 100 %% damaged.", index)
    for exam_id in range(20):
        log_message(40, "Exam %d is held.", exam_id)
    log_message(61, "%064x.dcm is 100 %% damaged.", 0)
    assert lines[:9] == [f"{index:064x}.dcm is 100 % damaged." for index in range(9)]
    assert lines[9] == f"{9:064x}.dcm is 100 % damaged. [repeats are suppressed for up to 60 s]"
    assert lines[10:30] == [f"Exam {exam_id} is held." for exam_id in range(20)]
    assert lines[30:] == [f"{0:064x}.dcm is 100 % damaged. [2990 repeats were suppressed]"]
