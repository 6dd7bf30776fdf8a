"""How any layer tells the user something. A run shows these messages and keeps them in its log."""

import logging

notices = logging.getLogger("stepkit")
