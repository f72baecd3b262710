"""Resumable HTTP downloads."""

import shutil
import ssl
from collections.abc import Callable
from pathlib import Path

import httpx

from pipelines.errors import TryAgainError


def download_file(url: str, path: Path, on_progress: Callable[[str], None]) -> None:
    """Download `url` to `path`, resuming after the bytes that it already holds. The caller verifies the checksum."""
    offset = path.stat().st_size if path.exists() else 0
    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={offset}-"} if offset else {})
    context = ssl.create_default_context()  # the system's CAs include that of a hospital's proxy
    try:
        with httpx.stream("GET", url, headers=headers, timeout=30, follow_redirects=True, verify=context) as response:
            if response.is_success:
                is_resumed = response.status_code == httpx.codes.PARTIAL_CONTENT
                _write_response(response, path, offset if is_resumed else 0, on_progress)
            elif response.status_code != httpx.codes.REQUESTED_RANGE_NOT_SATISFIABLE:  # `path` is complete
                raise TryAgainError(f"{url} returned HTTP {response.status_code} {response.reason_phrase}.")
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise TryAgainError(f"{url} cannot be reached ({error}).") from error


def _write_response(response: httpx.Response, path: Path, offset: int, on_progress: Callable[[str], None]) -> None:
    remaining, reported = int(response.headers.get("Content-Length", 0)), ""
    if remaining > shutil.disk_usage(path.parent).free:
        raise TryAgainError(f"{path.parent} has less than the required {remaining / 1e9:.1f} GB of free space.")
    total = offset + remaining
    size = f"{total / 1e6:,.0f} MB"
    try:
        with path.open("ab" if offset else "wb") as file:
            for chunk in response.iter_raw():
                offset += file.write(chunk)
                progress = f"{20 * offset // total * 5}% of {size}" if remaining else f"{offset // 10**7 * 10} MB"
                if reported != (reported := progress):
                    on_progress(f"Downloading {path.name}: {progress}")
    except httpx.TransportError as error:
        raise TryAgainError(f"The download of {path.name} was interrupted. Repeat the command to resume.") from error
