import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import Raw

from executor.mesos import statuses
from executor.mesos.http import ResponseParser
from executor.mesos.outbox import Outbox
from executor.mesos.recordio import ProtocolError, RecordReader
from executor.mesos.wire import Acknowledged, Id


def pieces(data, size):
    return [data[at : at + size] for at in range(0, len(data), size)]


@given(st.lists(st.binary(max_size=40), max_size=6), st.integers(1, 30), st.integers(1, 30))
def test_records_survive_any_chunking_and_any_packets(records, chunk_size, packet_size):
    stream = b"".join(b"%d\n%s" % (len(record), record) for record in records)
    body = b"".join(b"%x\r\n%s\r\n" % (len(chunk), chunk) for chunk in pieces(stream, chunk_size))
    response = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n" + body + b"0\r\n\r\n"
    parser, reader = ResponseParser(), RecordReader()
    assert [
        record for packet in pieces(response, packet_size) for record in reader.feed(parser.feed(packet))
    ] == records
    assert (parser.status, parser.complete) == (200, True)


@pytest.mark.parametrize("data", [b"x\n", b"\n", b"-1\n", b"9" * 21, b"999999999999\n"])
def test_a_bad_record_length_is_refused_at_once(data):
    with pytest.raises(ProtocolError):
        RecordReader().feed(data)


def test_a_response_with_a_length():
    parser = ResponseParser()
    assert parser.feed(b"HTTP/1.1 400 Bad\r\ncontent-length: 3\r\n\r\nwhy and more") == b"why"
    assert (parser.status, parser.complete) == (400, True)
    with pytest.raises(ProtocolError):
        ResponseParser().feed(b"SSH-2.0\r\n\r\n")


def test_an_update_is_kept_in_order_until_it_is_acknowledged():
    outbox, task_id = Outbox(), Id(value="t")
    outbox.add_task("t", Raw(b"{}"))
    first, second = (statuses.status(task_id, state) for state in ("TASK_RUNNING", "TASK_FINISHED"))
    for status in (first, second):
        outbox.add_update(status)
    for status in (first, second):
        assert outbox.next_to_send() is status
        outbox.delivered(status)
    assert outbox and outbox.next_to_send() is None
    assert len(outbox.resubscription()["unacknowledged_tasks"]) == 1
    outbox.acknowledge(Acknowledged(task_id=task_id, uuid=second.uuid))
    assert outbox.resubscription() == {
        "unacknowledged_tasks": [],
        "unacknowledged_updates": [{"status": first}],
    }
    outbox.acknowledge(Acknowledged(task_id=task_id, uuid=first.uuid))
    assert not outbox
