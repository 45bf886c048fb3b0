"""Gives the engine's messages to the logger "drawbar", which prints them on stderr until a program changes it."""

import atexit
import logging

from drawbar import _C

# DeepSpeed's clients write to this logger, and set its level.
deepspeed_logger = logging.getLogger("DeepSpeed")


def send_messages_to_logging() -> None:
    logger = logging.getLogger("drawbar")
    if not logger.handlers:
        logger.addHandler(logging.StreamHandler())
        logger.propagate = False
    logger.setLevel(logger.level or logging.INFO)
    _C.set_log_sink(lambda line: logger.log(logging.WARNING if line.startswith("warning") else logging.INFO, line))
    # An engine may outlive the interpreter.
    atexit.register(_C.set_log_sink, None)
