"""What a real master cannot be made to do."""

import http.server
import json
import queue
import threading

from executor.scheduler.pools.mesos.api.master import Master
from executor.scheduler.pools.mesos.api.subscription import Subscription
from executor.scheduler.store.records import Destination


def test_16_a_master_that_falls_silent_is_subscribed_to_again():
    calls, done = queue.Queue(), threading.Event()
    event = json.dumps({"subscribed": {"framework_id": {"value": "f"}, "heartbeat_interval_seconds": 0.01}})
    record = f"{len(event)}\n{event}"

    class Silent(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            calls.put(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.wfile.write(
                f"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n{len(record):x}\r\n{record}\r\n".encode()
            )
            done.wait()

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Silent) as server:
        threading.Thread(target=server.serve_forever).start()
        subscription = Subscription(Master(Destination(master=f"127.0.0.1:{server.server_port}")), {}, print)
        try:
            assert [calls.get(timeout=30).get("framework_id") for _ in range(2)] == [None, {"value": "f"}]
        finally:
            subscription.close(), done.set(), server.shutdown()
