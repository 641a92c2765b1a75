"""Where logs are, and how to read them."""

from dataclasses import dataclass, field
from pathlib import Path

from foreplan.core.errors import DataError, SettingsError
from foreplan.data.csv_files import Decimal
from foreplan.data.csv_logs import read_csv_logs
from foreplan.data.logs import ActionKind, Logs
from foreplan.data.minari_logs import find_dataset, read_minari_logs
from foreplan.data.npz_logs import read_npz_logs
from foreplan.data.roles import Columns

_REPLAY_BUFFER = "replay_buffer.npz"


@dataclass(frozen=True)
class LogFile:
    """A CSV file, an .npz, an mbrl-lib folder, or a Minari dataset's folder or id."""

    path: str | Path
    columns: Columns = field(default_factory=dict)  # or arrays, where they have other names
    action_kind: ActionKind | None = None  # where the logs leave it in doubt
    decimal: Decimal | None = None

    def read(self, known_kind: ActionKind | None = None) -> Logs:
        path, kind = Path(self.path), known_kind or self.action_kind
        if (path / _REPLAY_BUFFER).is_file():
            path /= _REPLAY_BUFFER
        if path.is_file() and path.suffix.lower() != ".npz":
            return read_csv_logs(path, self.columns, kind, self.decimal)
        if path.is_file():
            return read_npz_logs(path, self.columns, kind)
        if self.columns:
            raise SettingsError(f"columns are named only in a CSV or .npz, and {path} is neither")
        if (folder := find_dataset(path)) is not None:
            return read_minari_logs(folder)
        raise DataError(
            f"{path} is no CSV file, .npz, mbrl-lib folder or Minari dataset on this machine"
        )
