"""`tensorwire files`. It is the client's, so that a laptop with the light install has it."""

import argparse
import contextlib
import json
import os
import sys
from datetime import datetime
from pathlib import Path, PurePosixPath

from tensorwire.connection.route import route_to
from tensorwire.files.folder import Folder
from tensorwire_shared import __version__
from tensorwire_shared.addresses import DEFAULT_PORT
from tensorwire_shared.errors import InvalidArgumentError, MissingFileError, TensorwireError, one_line
from tensorwire_shared.limits import format_size
from tensorwire_shared.remote_paths import remote_path


def _list(folder: Folder, options: argparse.Namespace) -> None:
    listing = folder.listing(remote_path(options.folder))
    if options.json:
        print(json.dumps(listing, indent=2))
        return
    for entry in listing["entries"]:
        size = "" if entry["is_folder"] else format_size(entry["bytes"])
        name = one_line(entry["name"]) + "/" * entry["is_folder"]
        print(f"{size:>10}  {datetime.fromtimestamp(entry['modified']):%Y-%m-%d %H:%M}  {name}")
    for name in listing["unreadable"]:
        print(f"Cannot be read: {one_line(name)}", file=sys.stderr)
    limit = "" if listing["limit"] is None else f" of {format_size(listing['limit'])}"
    print(f"You use {format_size(listing['used'])}{limit}.", file=sys.stderr)


def _is_folder(folder: Folder, path: PurePosixPath) -> bool:
    try:
        return not path.parts or any(
            e["name"] == path.name and e["is_folder"] for e in folder.listing(path.parent)["entries"]
        )
    except MissingFileError:
        return False


def _put(folder: Folder, options: argparse.Namespace) -> None:
    source, target = Path(options.source).expanduser(), remote_path(options.target)
    name, is_contents = Path(os.path.abspath(source)).name, options.source.endswith(("/.", os.sep + "."))
    is_inside = options.target.endswith(("/", "\\")) or not target.parts
    if not is_contents and (is_inside or (not source.is_dir() and _is_folder(folder, target))):
        target = remote_path(target / name)
    elif not is_contents and target.name != name and _is_folder(folder, target):
        raise InvalidArgumentError(
            f"{target} exists: write {target}/ to put {name} inside it, or {source}/. to put its contents there"
        )
    paths = {}
    for file in _files_in(source) if source.is_dir() else [source]:
        if file.exists() and not file.is_file():
            raise InvalidArgumentError(f"{file} is not a regular file")
        if "\\" in (inner := file.relative_to(source).as_posix()):
            raise InvalidArgumentError(f"{file} has a backslash in its name, which separates folders on the server")
        paths[file] = remote_path(target / inner)
    for file, path in paths.items():
        folder.put(file, path)
        print(f"put {one_line(str(path))}")


def _files_in(source: Path) -> list[Path]:
    def refuse(error: OSError) -> None:
        raise error

    walk = os.walk(source, onerror=refuse, followlinks=True)
    return sorted(Path(folder, name) for folder, _, names in walk for name in names)


def _get(folder: Folder, options: argparse.Namespace) -> None:
    source, target = remote_path(options.source), Path(options.target).expanduser()
    if target.is_dir() or options.target.endswith(("/", os.sep)):
        target /= source.name
    if left := _fetch(folder, source, target, _is_folder(folder, source)):
        raise InvalidArgumentError(f"the rest was copied, but these cannot be read on the server: {', '.join(left)}")


def _fetch(folder: Folder, source: PurePosixPath, target: Path, is_folder: bool) -> list[str]:
    """Gives the paths that it had to leave out."""
    if not is_folder:
        target.parent.mkdir(parents=True, exist_ok=True)
        folder.get(source, target)
        print(f"got {one_line(str(target))}")
        return []
    listing = folder.listing(source)
    left = [f"{source}/{name}" for name in listing["unreadable"]]
    for entry in listing["entries"]:
        name = entry["name"]
        if Path(name).name != name or remote_path(name).parts != (name,):  # the server does not choose where files go
            raise InvalidArgumentError(f"{name!r} in {source} cannot be a file's name here")
        if source.parts or name != "common":
            left += _fetch(folder, remote_path(source / name), target / name, entry["is_folder"])
    return left


def _remove(folder: Folder, options: argparse.Namespace) -> None:
    for path in list(map(remote_path, options.paths)):
        if not path.parts:
            raise InvalidArgumentError("name a file or a folder inside your folder on the server")
        folder.remove(path, options.recursive)
        print(f"removed {one_line(str(path))}")


def _parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser("tensorwire", epilog="The other commands come with the server: pip install .")
    top.add_argument("--version", action="version", version=f"tensorwire {__version__}")
    about = "List, put, get and remove your files on a server."
    files = top.add_subparsers(required=True, metavar="COMMAND").add_parser("files", help=about, description=about)
    commands = files.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: object, text: str) -> argparse.ArgumentParser:
        parser = commands.add_parser(name, help=text, description=text)
        parser.add_argument("--url", help=f"The server. Default: TENSORWIRE_URL, or else 127.0.0.1:{DEFAULT_PORT}.")
        parser.add_argument("--token", help="Your token. Default: TENSORWIRE_TOKEN.")
        parser.set_defaults(run=run)
        return parser

    parser = command("list", _list, "Show what a folder holds.")
    parser.add_argument("folder", nargs="?", default="", metavar="FOLDER")
    parser.add_argument("--json", action="store_true", help="Print JSON.")
    parser = command("put", _put, "Copy a file or a folder to the server.")
    parser.add_argument("source", metavar="LOCAL")
    parser.add_argument("target", nargs="?", default="", metavar="REMOTE", help="Its name, or a folder with a final /.")
    parser = command("get", _get, "Copy a file or a folder from the server.")
    parser.add_argument("source", metavar="REMOTE")
    parser.add_argument("target", nargs="?", default=".", metavar="LOCAL", help="Its name, or a folder to put it in.")
    parser = command("remove", _remove, "Remove files from the server.")
    parser.add_argument("paths", nargs="+", metavar="REMOTE")
    parser.add_argument("-r", "--recursive", action="store_true", help="Remove folders, with all that they hold.")
    return top


def main() -> None:
    if sys.argv[1:2] in (["serve"], ["status"], ["sessions"], ["workers"], ["unpublish"], ["token"]):
        sys.exit(f"tensorwire: {sys.argv[1]} comes with the server; run it on that machine, or `pip install .` here")
    options = _parser().parse_args()
    url = options.url or os.environ.get("TENSORWIRE_URL", "").strip() or f"127.0.0.1:{DEFAULT_PORT}"
    try:
        route = route_to(url, options.token)
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(route.stop)
            options.run(Folder(route.endpoint), options)
    except (TensorwireError, OSError) as error:
        sys.exit(f"tensorwire: {one_line(str(error))}")
    except KeyboardInterrupt:
        sys.exit(130)
