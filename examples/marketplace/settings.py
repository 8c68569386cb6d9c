"""Settings, from the environment. Times are seconds, and amounts are cents."""

import os

DATABASE = os.environ.get("FOLDLINE_LOG", "postgresql:///marketplace")
PARTNERS = os.environ.get("PARTNERS_URL", "http://127.0.0.1:8001")
SHOP = os.environ.get("SHOP_URL", "http://127.0.0.1:8000")
WEBHOOK_SECRET = os.environ["WEBHOOK_SECRET"]
WEBHOOK_WAIT = float(os.environ.get("WEBHOOK_WAIT", 30))
MONTH = float(os.environ.get("MONTH", 30 * 86400))
LEASE = float(os.environ.get("LEASE", 10))
NEEDS_APPROVAL = 50_000
