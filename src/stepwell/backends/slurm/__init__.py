"""Jobs on a Slurm cluster, through its commands on this machine."""
