"""A Hub made of folders, in place of `snapshot_download`."""

import shutil

from huggingface_hub.utils import filter_repo_objects


class FakeHub:
    def __init__(self, cache):
        self.cache, self.is_offline, self._commits = cache, False, {}

    def publish(self, name, folder, branch="main"):
        commit = f"{len(self._commits):040x}"
        self._commits |= dict.fromkeys([(name, branch), (name, commit)], (commit, folder))
        return self.cache / commit

    def __call__(self, name, revision, allow_patterns, tqdm_class):
        """Offline, it fails like the client if the patterns match a file that is not cached."""
        if (name, revision or "main") not in self._commits:
            raise OSError("404")
        commit, folder = self._commits[name, revision or "main"]
        (snapshot := self.cache / commit).mkdir(parents=True, exist_ok=True)
        for file in filter_repo_objects([path.name for path in folder.iterdir()], allow_patterns=allow_patterns):
            if not (snapshot / file).exists():
                if self.is_offline:
                    raise FileNotFoundError(f"the cached snapshot lacks {file}")
                shutil.copy(folder / file, snapshot)
        return str(snapshot)
