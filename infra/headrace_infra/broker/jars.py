"""Fetches Kafka's jars once, and checks them against the sums that ship in `jars.sha256`.

To move to another Kafka release, change `COORDINATES` and run `python -m headrace_infra.broker.jars`.
"""

import hashlib
import logging
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from rich.console import Console
from rich.progress import track

from headrace_infra.folders import cache_dir
from headrace_schemas.errors import HeadraceError

KAFKA_VERSION = "4.4.0"
# Kafka's POM names no logging backend, and without one even start-up errors are silent.
COORDINATES = f"org.apache.kafka:kafka_2.13:{KAFKA_VERSION}+org.slf4j:slf4j-simple:1.7.36"
_SUMS = Path(__file__).with_name("jars.sha256")


def classpath() -> list[Path]:
    """Every jar, verified. Missing or damaged ones are downloaded, with progress on stderr."""
    sums = {path: digest for digest, path in map(str.split, _SUMS.read_text().splitlines())}
    if missing := {path: digest for path, digest in sums.items() if _sha256(_cached(path)) != digest}:
        _download(missing)
    return [_cached(path) for path in sums]


def _cached(path: str) -> Path:
    return cache_dir() / "jars" / Path(path).name


def _sha256(file: Path) -> str | None:
    return hashlib.sha256(file.read_bytes()).hexdigest() if file.exists() else None


def _download(sums: dict[str, str]) -> None:
    import pooch
    from jgo.constants import MAVEN_CENTRAL_URL

    repository = (os.environ.get("HEADRACE_MAVEN_URL") or MAVEN_CENTRAL_URL).rstrip("/")
    names = {path: Path(path).name for path in sums}
    pooch.get_logger().setLevel(logging.WARNING)
    # Pooch downloads to a temporary name and verifies before renaming, so no interruption poisons the cache.
    jars = pooch.create(
        cache_dir() / "jars",
        base_url="",
        registry={names[path]: digest for path, digest in sums.items()},
        urls={names[path]: f"{repository}/{path}" for path in sums},
        retry_if_failed=2,
    )
    jars.path.mkdir(parents=True, exist_ok=True)
    console = Console(stderr=True)
    console.print(f"Downloading {len(sums)} jars of Apache Kafka {KAFKA_VERSION}, once.", highlight=False)
    with ThreadPoolExecutor(8) as pool:
        try:
            fetched: Iterable[str] = pool.map(jars.fetch, names.values())
            list(track(fetched, "Kafka", total=len(sums), console=console))
        except (OSError, ValueError) as error:
            raise HeadraceError(
                f"cannot download Kafka: {error}\nTo use a Maven mirror, set HEADRACE_MAVEN_URL."
            ) from error
        finally:
            pool.shutdown(cancel_futures=True)


def _write_sums() -> None:
    import jgo

    lines = []
    for artifact in jgo.resolve(COORDINATES):
        jar = artifact.resolve()
        folder = Path(*artifact.groupId.split("."), artifact.artifactId, artifact.version)
        lines.append(f"{_sha256(jar)}  {(folder / jar.name).as_posix()}\n")
    _SUMS.write_text("".join(lines))


if __name__ == "__main__":
    _write_sums()
