from stepwell.backends.kubernetes import states
from stepwell.backends.protocol import JobState
from stepwell.jobs.job_executor import job_failure


def hint(state):
    return job_failure(state, "gpu", "job/0").hint


def test_a_backends_own_remedy_replaces_the_usual_one():
    assert "`image`" in hint(JobState("ended", "image"))
    waiting = {"reason": "CreateContainerConfigError", "message": 'secret "db" not found'}
    status = {"containerStatuses": [{"name": "step", "state": {"waiting": waiting}}]}
    pod = {"metadata": {"labels": {"stepwell/job": "job"}}, "status": status}
    assert "`secrets`" in hint(states.read_pod(pod, None).state)
