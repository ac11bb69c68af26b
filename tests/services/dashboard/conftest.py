from tests.services.dashboard.browsing import browser, page  # noqa: F401
