import shutil

from jobs import EXAMPLES
from trl.experimental.harbor import HarborSpec


def test_trl_plays_and_grades_rollouts(tmp_path):
    shutil.copytree(EXAMPLES / "no-network", tmp_path / "no-network")
    spec = HarborSpec(str(tmp_path), agent="openenvvm.harbor.trl:MicroVMBashEnv")
    scripted = {"getent hosts pypi.org || echo offline >network.txt": 1, "true": 0}
    for command, reward in scripted.items():
        environment = spec.environment_factory()
        assert "pypi.org" in environment.reset(**spec.train_dataset[0])
        assert "console=" in environment.bash("cat /proc/cmdline")
        environment.bash(command)
        assert spec.reward_funcs(environments=[environment]) == [reward]
