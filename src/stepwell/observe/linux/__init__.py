"""The Linux watcher: ptrace, with a seccomp filter that stops only the calls of interest."""
