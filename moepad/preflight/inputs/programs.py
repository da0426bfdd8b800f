"""What a command is known to do. One that is in no table here may start a server."""

import re


def _starting(patterns: str) -> re.Pattern[str]:
    """Matches a command that starts with one of the patterns, in which `~` is a space."""
    return re.compile(f"({'|'.join(patterns.split()).replace('~', ' ')})( |$)", re.DOTALL)


SHELL = _starting("sh bash dash zsh ash")
SHEBANG = re.compile(r"#!.*\b(ba|da|z|a)?sh\b")
# What follows one of these is the flags of `vllm serve`.
SERVER = _starting(r"""
    (vllm|\$\S*VLLM\S*|python(~-u)?~-m~vllm\.entrypoints\.cli\.main)~serve
    python(~-u)?~-m~dynamo\.vllm
    python(~-u)?~-m~vllm\.entrypoints\.(\w+\.)*(api|grpc)_server(\.entry)?
""")
DOCKER_RUN = _starting(r"(docker|podman|nerdctl)(~container)?~(run|create)")
DOCKER_SWITCH = re.compile(
    r"-[ditPq]+|--(rm|detach|interactive|tty|privileged|init|read-only|publish-all|quiet|replace"
    r"|no-healthcheck|oom-kill-disable|sig-proxy|use-api-socket|env-host)"
)
# They run the command that follows on this machine, with the variables that they are given.
WRAPPER = _starting(r"""
    exec env sudo nohup time timeout setsid nice ionice numactl taskset stdbuf tini dumb-init uvx
    command (uv|conda|mamba|micromamba|poetry|pipenv|pixi)~run
""")
ACTIVATION = _starting(r"""
    (source|\.)~(\S*/)?(activate|conda\.sh)  eval~\$\(\S*(conda|mamba)\)
""")
SETTERS = _starting(r"""
    read let getopts mapfile readarray shift printf~-v set(~\S+)*~--  set~[^-+]\S*
""")
_WRITERS = "cp mv ln tee sed curl wget yq rsync scp install patch"
WRITERS = _starting(_WRITERS)
_STARTS_IN_PYTHON = r"vllm(?!\.__version__|[;,]|$)|subprocess|system|popen|exec|spawn|runpy|serve"
# They start no server.
INERT = _starting(rf"""
    {_WRITERS}
    : true false test echo printf set cd pushd popd pwd exit return break continue wait trap ulimit
    umask shopt hash type which command~-[vV] exec$ env$ printenv sleep date hostname uname id
    whoami nproc free df du ps kill pkill pgrep killall lsof ss netstat ip ifconfig nc ping dig
    getent nslookup sysctl ldconfig sync logger log man ls cat head tail e?grep cut tr sort uniq wc
    seq expr bc awk jq envsubst base64 dirname basename realpath readlink mktemp stat mkdir rmdir rm
    touch chmod chown tar unzip gzip git aws~s3 gsutil xargs$ apt apt-get dnf yum pip3? module
    hf~(download|auth) huggingface-cli modelscope scontrol squeue
    nvidia-smi rocm-smi amd-smi (uv|conda|mamba|micromamba|poetry|pipenv|pixi)(?!.*\brun\b)
    (docker|podman|nerdctl)($|~(pull|ps|rm|stop|kill|logs|wait|inspect))
    (docker|podman|nerdctl)~(login|images?|network|volume|info|build|tag|push)
    ray~(start|stop|status)  (\S*/)?multi-node-serving\.sh~(leader|worker)
    vllm~(bench|chat|complete|collect-env|--version)
    python~-c(?=.*(print|download)|~import~[\w.,~]+$)(?!.*({_STARTS_IN_PYTHON}))
    find(?!.*~-(exec|ok))
    (find~.*~-exec|xargs(~-\S+)*)~(rm|chmod|chown|kill|echo|cat|ls)(?!.*~-exec)
    alias unalias jobs disown clear tput yes diff cmp file tree tac rev nl paste column md5sum
    sha\d+sum gunzip xz zstd bzip2 chgrp truncate mount umount uptime arch getconf lscpu lsblk lspci
    lsmod modprobe dmesg ibstat ibv_devinfo ibdev2netdev rocminfo nvcc
    numactl~(-H|--hardware|--show) apk update-ca-certificates s5cmd rclone (gcloud|az)~storage
    kubectl~(get|logs|describe|wait)
    python~-m~(pip|venv|json\.tool|dynamo\.(frontend|planner|router)\S*)  [A-Z][A-Z0-9_]*$
""")
_BESIDE_A_SERVER = re.compile(r"router|exporter|proxy|operator|gateway")
# Schedulers and controllers set these. One that is not seen here may be set at the start.
INJECTED = re.compile(
    r"(LWS|SLURM|PET|GROVE|OMPI|PMIX?|PBS|SKYPILOT|KUBERAY|MASTER)_\w+"
    r"|(LOCAL_)?WORLD_SIZE|(LOCAL_|NODE_)?RANK|JOB_COMPLETION_INDEX"
)
OTHER_ENGINE = re.compile(r"sglang|trtllm|ollama|text-(generation|embeddings)|dcgm|device-plugin")
DEVICE = re.compile(r"gpu|nvidia|/dev/kfd")
# In a command, a variable, a file or a key, the sign of a server.
SIGNS = re.compile(
    r"\bvllm['\", ]+serve\b|vllm\.entrypoints|dynamo\.vllm|ray\.serve\.llm|\s-(tp|dp)[ =]"
    r"|(?i:(tensor|data|pipeline|expert).?parallel|gpu.?memory.?util|max.?model.?len)"
    r"|--(model|served.model.name|moe.backend)\b(?!-)|\bVLLM_(ROCM_|USE_|MOEPAD_(?!DRY))"
)
SERVING_KIND = re.compile(r"InferenceService|LLM|NIMService|DynamoGraphDeployment")
DYNAMO_FLAG = re.compile(
    r"--(is-\w+-worker|connector|disaggregation-mode|migration-limit|dyn-[\w-]+|\w+-plane)(=|$)"
)


def is_vllm_image(image: str) -> bool:
    """A registry, or a folder in one, may be called a proxy or a gateway. The image may not."""
    name = image.lower().partition("@")[0].rpartition("/")[2].partition(":")[0]
    return "vllm" in image.lower() and not _BESIDE_A_SERVER.search(name)
