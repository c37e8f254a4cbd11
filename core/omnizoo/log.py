"""The package's logger. It writes to stderr unless the program has set up logging itself."""

import logging
import os
import sys


class _Fallback(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if not logging.getLogger().handlers and logger.handlers == [self]:
            print(self.format(record), file=sys.stderr)


logger = logging.getLogger("omnizoo")
logger.addHandler(_Fallback())
if logger.level == logging.NOTSET:
    logger.setLevel(os.environ.get("OMNIZOO_LOG_LEVEL", "INFO").upper())
