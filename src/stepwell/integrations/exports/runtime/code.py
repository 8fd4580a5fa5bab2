from stepwell.integrations.exports.runtime.bootstrap import code_objects, fetch_code  # noqa: F401  # moved
