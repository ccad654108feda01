"""Chooses the files that `--code` sends: those that Git lists, less the folders that the job leaves out."""

import os
import stat
from collections.abc import Collection, Iterable, Iterator, Sequence

from executor.job import git
from executor.job.project import Entry, Folder, within_limits
from isolators.base import log
from isolators.base.paths import is_within
from isolators.errors import EXIT_USAGE, Invalid, brief, describe_os_error


def _folders_above(paths: Iterable[str]) -> set[str]:
    folders = {""}
    for path in paths:
        while (path := os.path.dirname(path)) not in folders:
            folders.add(path)
    return folders


def _in_repository(path: str, inside: str, without: Collection[str]) -> Iterator[Entry]:
    """Yields the entries of the submodule or nested repository at `inside`, by its own ignore rules."""
    if git.is_checkout(nested := os.path.join(path, inside)):
        for entry in _chosen_by_git(nested, nested, without):
            yield entry._replace(path=f"{inside}/{entry.path}")
    else:
        log.warning("the submodule %s is not checked out, so it is sent as an empty folder", brief(nested))


def _listed(
    path: str, repository: git.Repository, listing: git.Listing, without: Collection[str]
) -> Iterator[Entry]:
    """Yields the entries for the files in Git's listing, and for every folder that Git does not ignore.

    This walks the folder itself, so that no link is followed, whatever Git's index says. Git lists no
    folders, and a script may need an empty one, so Git is asked about the folders at each depth."""
    needed, level = _folders_above(listing.files | listing.repositories) | listing.repositories, [""]
    with Folder(path) as folder:
        while level:
            folders = []
            for entry in (entry for inside in level for entry in folder.entries_in(inside)):
                if (
                    os.path.basename(entry.path) == git.GIT_FOLDER
                    or os.path.join(path, entry.path) in without
                ):
                    continue
                if stat.S_ISDIR(entry.mode):
                    folders.append(entry)
                elif entry.path in listing.files:
                    yield entry
            ignored = repository.ignored(path, [entry.path for entry in folders if entry.path not in needed])
            level = []
            for entry in folders:
                if entry.path in ignored:
                    continue
                yield entry
                if entry.path in listing.repositories:
                    yield from _in_repository(path, entry.path, without)
                else:
                    level.append(entry.path)


def _chosen_by_git(path: str, top: str, without: Collection[str]) -> Iterator[Entry]:
    """Yields what Git would keep of `path`. `top` is the checkout that holds it, or else `path` itself."""
    with git.opened(top) as repository:
        without = {*without, repository.temporary}
        listing = repository.listing(path, [each for each in without if is_within(each, path)])
        # Whoever names a folder that its checkout ignores, such as dist/, wants what is in it.
        if path != top and not any(listing) and repository.ignored(top, [os.path.relpath(path, top)]):
            yield from _chosen_by_git(path, path, without)
        else:
            yield from _listed(path, repository, listing, without)


def _needs_git(rules: str) -> Invalid:
    return Invalid(
        f"cannot send the code: git is not installed, and only it can tell what {brief(rules)} leaves out",
        "Install git.",
        EXIT_USAGE,
    )


def _chosen_without_git(path: str, top: str | None, without: Collection[str]) -> Iterator[Entry]:
    """Yields every entry, for a host that has no Git. Raises Invalid if any ignore rule could apply."""

    def walk(inside: str) -> Iterator[Entry]:
        for entry in folder.entries_in(inside):
            if (full := os.path.join(path, entry.path)) in without:
                continue
            if os.path.basename(full) in (git.GIT_FOLDER, ".gitignore"):
                raise _needs_git(full)
            yield entry
            if stat.S_ISDIR(entry.mode):
                yield from walk(entry.path)

    if top:
        raise _needs_git(os.path.join(top, git.GIT_FOLDER))
    if os.path.exists(git.usual_ignore_file()):
        raise _needs_git(git.usual_ignore_file())
    with Folder(path) as folder:
        yield from walk("")


def chosen_entries(folder: str, without: Sequence[str] = ()) -> list[Entry]:
    """Returns what `--code` sends of the folder. A folder precedes its contents, and no link is followed."""
    path = os.path.realpath(folder)
    left_out = {os.path.realpath(each) for each in without} - {path}
    try:
        # A folder that is missing is named here, and not in the words of a git that cannot start in it.
        os.scandir(path).close()
        top = git.checkout_of(path)
        if git.is_installed():
            entries = within_limits(folder, _chosen_by_git(path, top or path, left_out))
        else:
            entries = within_limits(folder, _chosen_without_git(path, top, left_out))
    except OSError as error:
        remedy = "Name a folder that you can read; one file goes with --file."
        raise Invalid(
            f"cannot send the code: {brief(describe_os_error(error))}", remedy, EXIT_USAGE
        ) from error
    links = (entry.path for entry in entries if stat.S_ISLNK(entry.mode))
    if outward := [link for link in links if not is_within(os.path.realpath(f"{path}/{link}"), path)]:
        log.warning(
            "links that lead out of %s are sent only as links: %s", folder, brief(", ".join(outward[:3]))
        )
    return entries
