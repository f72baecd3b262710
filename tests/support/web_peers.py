"""DICOMweb request bodies and a mock HTTP service."""

import io
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

MULTIPART_CONTENT_TYPE = 'multipart/related; type="application/dicom"; boundary=BOUNDARY'
PART_HEADER, CLOSING_BOUNDARY = b"--BOUNDARY\r\nContent-Type: application/dicom\r\n\r\n", b"--BOUNDARY--\r\n"


def encode_dataset(dataset):
    """Return `dataset` as the bytes of a DICOM file."""
    dataset.save_as(file := io.BytesIO(), enforce_file_format=True)
    return file.getvalue()


def build_multipart_body(*parts):
    """Return a multipart/related body of `parts`, which are datasets or bytes."""
    contents = (part if isinstance(part, bytes) else encode_dataset(part) for part in parts)
    return b"".join(PART_HEADER + content + b"\r\n" for content in contents) + CLOSING_BOUNDARY


@contextmanager
def run_mock_service(get_response, tls=None):
    """Serve HTTP on loopback, with the SSL context `tls` if given, and yield the URL and the list of requests.

    `get_response` maps a request to a status, headers and a body.
    """
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def respond(self):
            self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            requests.append(self)
            status, headers, body = get_response(self)
            with suppress(ConnectionError):
                self.send_response_only(status)
                for header in ({"Content-Length": len(body)} | headers).items():
                    self.send_header(*header)
                self.end_headers()
                self.wfile.write(body)

        do_GET = do_POST = respond  # noqa: N815

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http{'s' if tls else ''}://127.0.0.1:{server.server_port}/dicom-web", requests
        finally:
            server.shutdown()
