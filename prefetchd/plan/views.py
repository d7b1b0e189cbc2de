"""What a format tells of a view: a local directory that its reader opens as one version."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple, Protocol

from ..model import FilePlan, Selection

# From a path as the source names it, to where the job reads it when it is not local.
Mounted = Callable[[str], str]
NO_FRAGMENT = -1


class Item(NamedTuple):
    """The unit that is local or not."""

    path: str  # a file, or an index's directory
    column: int | None  # a top-level column's id; None for all of the file or directory
    fragment: int  # NO_FRAGMENT for an index
    rows: int  # of the fragment; 0 if unknown
    size: int  # of the whole file; 0 if unknown


class Link(NamedTuple):
    """A name in the view. Whatever the layout, one name is read for the same bytes."""

    name: str  # relative to the view's root, and never under another link's name
    path: str  # the file or directory that it stands for, as the source names it
    items: tuple[Item, ...]  # none if it must always lead to the mount


class Layout(NamedTuple):
    files: Mapping[str, bytes]  # by name relative to the view's root, in the order to write them
    links: Sequence[Link]  # to be made before `files`, which refer to them


class ViewPlanner(Protocol):
    @property
    def items(self) -> Sequence[Item]:
        """All that may become local, known from the manifest alone."""

    @property
    def required(self) -> Sequence[Item]:
        """The items that every layout links, since they cannot be read from elsewhere."""

    @property
    def has_blob_files(self) -> bool:
        """Whether it may have data beyond the files of its `items`."""

    @property
    def warnings_without_mount(self) -> Sequence[str]: ...

    @property
    def fetched_without_mount(self) -> Selection:
        """The selection, less the columns that only a mount could serve from the cache."""

    def needs_indices_without_mount(self) -> bool:
        """Whether the installed reader would not find an index that was left in the bucket."""

    def obstacle_without_mount(self) -> str | None:
        """Why the installed reader would not find some other part that was left there."""

    def needs(self, item: Item) -> tuple[FilePlan, ...] | None:
        """All that any read of `item` can ask for, or None if it can never be local.

        Reads footers, and may be called from several threads.
        """

    def layout(self, root: str, local: Collection[Item], remote: Collection[Item] = ()) -> Layout:
        """The view at `root`. Reads nothing.

        `local` is read through links, `remote` where the source names it, and all else where it is
        mounted, as is a `remote` item that some readers cannot take from another store.
        The files of one layout may be renamed over those of another, under open readers.
        """

    def contents(self, link: Link) -> Mapping[str, FilePlan] | None:
        """What must be cached before the name may lead to the cache, or None if it never may.

        A file's is under "". A directory's names are relative to it, and may have several parts.
        """
