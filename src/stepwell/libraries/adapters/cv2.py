"""OpenCV. It reads images, videos and models in compiled code."""

from ..interface import Adapter, Taker

ADAPTER = Adapter(
    only_stamps=True,
    keeps_no_state=True,
    shows_its_files=True,
    variables=("OPENCV_*",),
    # The second pattern has the functions that draw from its own generator.
    setter_patterns=(r"cv2\..*set[A-Z]", r"cv2\.(rand|kmeans|grabCut|ml\b|.*(Flann|Trainer))"),
    path_takers=(
        Taker("cv2", "open", "VideoCapture"),
        Taker("cv2", "load", "CascadeClassifier"),
        Taker(
            "cv2",
            """
            CascadeClassifier FileStorage VideoCapture VideoWriter haveImageReader imcount imread
            imreadanimation imreadmulti imwrite imwritemulti readOpticalFlow
            """,
        ),
        Taker(
            "cv2",
            "readNet readNetFromCaffe readNetFromDarknet readNetFromONNX readNetFromTensorflow",
            "dnn",
        ),
    ),
)
