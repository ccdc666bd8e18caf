"""The released tests here are never edited, so an internal module that they import keeps its old name."""

import sys
from types import SimpleNamespace

from fgrpo.storage.files import read_rows
from fgrpo.storage.folders import FORMAT_VERSION

sys.modules["fgrpo.disk"] = SimpleNamespace(FORMAT_VERSION=FORMAT_VERSION, read_rows=read_rows)
