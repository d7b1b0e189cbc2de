#!/usr/bin/env bash
# usage: sbatch --nodes 4 train.sbatch TABLE COLUMNS COMMAND...
#SBATCH --ntasks-per-node=1
set -euo pipefail
table=$1 columns=$2
shift 2

# Asked once, so that a commit in the next moment cannot give two nodes different versions.
version=$(prefetchd latest "$table")
srun prefetchd exec "$table" -c "$columns" --version "$version" -- "$@"
