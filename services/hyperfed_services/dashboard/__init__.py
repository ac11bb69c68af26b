"""Serves the dashboard: `service.py` streams each page's data, and `web.py` talks to browsers."""
