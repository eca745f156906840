"""AutoTVM's log lines. They are only recognised: they hold a template's knobs, and no schedule.

{"input": [target, template, ...], "config": ..., "result": ...}, or with "i" and "r" in version 0.1
"""

import re

START = re.compile(r'\{(?=.*"(?:i|input)"\s*:\s*\[\s*")(?=.*"(?:r|result)"\s*:\s*\[\s*\[)')
REASON = "it is AutoTVM's, whose records hold a template's knobs and no schedule to learn from"
