"""What the guest agent sends: a line of JSON each second, with each NIC's rates a second.

{"version": 1, "nics": [{"mac": "52:54:00:12:34:56", "packets": 9, "bytes": 900, "interrupts": 4, "requests": 1}]}
"""

VERSION = 1
CHANNEL_NAME = "org.vnuioa.agent.0"
MAX_LINE_BYTES = 4096
MAX_NICS = 24
