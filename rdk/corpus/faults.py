"""What becomes of a bad record."""

import warnings
from dataclasses import dataclass

from rdk.errors import RdkError, RdkWarning

MAX_RECORD = 1 << 25  # characters: some 8 million tokens


class Unskippable(RdkError):
    """A record over a limit, whose end may never come, or a choice that is the user's to make."""


def too_long(where: str) -> Unskippable:
    return Unskippable(f"{where}: a record is over the limit of {MAX_RECORD:,} characters")


@dataclass
class Faults:
    """Stops at the first bad record, or with `skip` counts them. `with faults:` guards one."""

    skip: bool = False
    count: int = 0
    first: str = ""

    def report(self, error: RdkError) -> None:
        if isinstance(error, Unskippable):
            raise error
        if not self.skip:
            raise RdkError(f"{error} (--skip-bad skips such records)") from error
        self.count += 1
        self.first = self.first or str(error)

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        if isinstance(error, RdkError):
            self.report(error)
        return isinstance(error, RdkError)

    def warn(self) -> None:
        if self.count:
            what = "1 bad record" if self.count == 1 else f"{self.count:,} bad records, the first"
            warnings.warn(f"skipped {what} at {self.first}", RdkWarning, stacklevel=2)
