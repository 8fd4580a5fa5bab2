def pytest_configure(config):
    config.addinivalue_line(
        "markers", "extras: needs a library beyond the extra `test`; `make test-reuse` omits these"
    )
