"""AiiDA's own scheduler class and local transport, against whichever `hq` is on the path."""

import json
from pathlib import Path

from aiida.common.datastructures import CodeRunMode
from aiida.schedulers.datastructures import JobState, JobTemplate, JobTemplateCodeInfo
from aiida.transports.plugins.local import LocalTransport
from aiida_hyperqueue.scheduler import HyperQueueScheduler

from support import GATE, cli, until

scheduler = HyperQueueScheduler()


def submit(name, code, cores):
    template = JobTemplate()
    template.shebang, template.job_name = "#!/bin/bash", name
    template.sched_output_path, template.sched_error_path = "_scheduler-stdout.txt", "_scheduler-stderr.txt"
    template.max_wallclock_seconds, template.priority = 600, 3
    template.job_resource = scheduler.create_job_resource(num_cpus=cores, memory_mb=100)
    template.codes_info = [
        JobTemplateCodeInfo(cmdline_params=["sh", "-c", code], use_double_quotes=[False] * 2)
    ]
    template.codes_run_mode = CodeRunMode.SERIAL
    folder = Path(name).absolute()
    folder.mkdir()
    (folder / "_aiidasubmit.sh").write_text(scheduler.get_submit_script(template))
    return scheduler.submit_job(str(folder), "_aiidasubmit.sh")


def poll():
    return {job.job_id: (job.title, job.job_state) for job in scheduler.get_jobs()}


# A login shell would reset the path.
with LocalTransport(use_login_shell=False) as transport:
    scheduler.set_transport(transport)
    assert poll() == {}
    first = submit("aiida-1", f"echo $HQ_CPUS; echo oops >&2; {GATE}", cores=3)
    until(lambda: poll() == {first: ("aiida-1", JobState.RUNNING)})
    second = submit("aiida-2", f"touch started; {GATE}", cores=2)
    assert poll() == {first: ("aiida-1", JobState.RUNNING), second: ("aiida-2", JobState.QUEUED)}

    Path("aiida-1/go").touch()
    until(lambda: poll() == {second: ("aiida-2", JobState.RUNNING)} and Path("aiida-2/started").exists())
    assert scheduler.kill_job(second)
    until(lambda: poll() == {})
    assert not scheduler.kill_job("99")

    details = scheduler.get_detailed_job_info(first)
    assert json.loads(details["stdout"])[0]["info"]["task_stats"]["finished"] == 1, details
    assert [job["state"] for job in json.loads(cli("job", "list", "--json"))] == ["succeeded", "cancelled"]
