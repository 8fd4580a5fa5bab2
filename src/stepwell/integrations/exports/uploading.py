import sys

from stepwell.integrations.exports import upload  # moved

sys.modules[__name__] = upload
