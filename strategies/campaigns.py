"""What the command line and the pytest plugin use of the harness. It is no part of the public interface."""

from . import _journal as journal
from ._engines.suite import engine_suite
from ._fuzz.campaign import Campaign
from ._fuzz.results import Results
from ._fuzz.suite import Cause, Failure, SuiteMaker, Trial, WorkerConfig
from ._saved.codec import encode
from ._saved.files import CASE_TYPES, decode_case, dumps, read_file, save_finding
from ._selftest.drawing import damaged_batch
from ._selftest.properties import own_suite
from ._servers.client import API_KEY, ServerClient, without_the_key
from ._servers.live import LiveServer
from ._servers.script import script_for
from ._servers.search import ServerFinding, ServerResults, ServerSearch
from ._servers.traffic import themes_for
