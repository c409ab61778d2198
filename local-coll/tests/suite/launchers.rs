//! Joining by what a launcher has put in the environment.

use std::env;

use local_coll::{Error, Group, Op};

use crate::{
    assert_fails,
    job::{Job, Rank, each_case, finish},
};

const TORCHRUN: &str = "RANK={rank} WORLD_SIZE=2 LOCAL_RANK={rank} LOCAL_WORLD_SIZE=2";
const OPEN_MPI: &str =
    "OMPI_COMM_WORLD_RANK={rank} OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_SIZE=2";
const MPICH: &str = "PMI_RANK={rank} PMI_SIZE=2 MPI_LOCALNRANKS=2";
const SLURM: &str = "SLURM_PROCID={rank} SLURM_NTASKS=2 SLURM_NNODES=1";

/// Starts a rank that sees these variables, and none from a launcher of the tests themselves.
fn launch(job: &Job, rank: usize, variables: &str) -> Rank {
    let variables = variables.replace("{rank}", &rank.to_string()).replace("{name}", &job.name);
    job.start_with(rank, 2, |command| {
        command.env_clear().envs(variables.split_whitespace().filter_map(|it| it.split_once('=')));
    })
}

#[test]
fn two_jobs_of_any_launcher_form_two_groups() {
    each_case(
        [
            (TORCHRUN, "MASTER_ADDR={name} MASTER_PORT=2950{job} TORCHELASTIC_RUN_ID=none"),
            (TORCHRUN, "TORCHELASTIC_RUN_ID={name} TORCHELASTIC_RESTART_COUNT={job}"),
            (TORCHRUN, "MASTER_PORT={name}{job} SLURM_PROCID=0 SLURM_NTASKS=1 SLURM_JOB_ID=1"),
            (OPEN_MPI, "PMIX_NAMESPACE={name}@{job}"),
            (OPEN_MPI, "OMPI_MCA_ess_base_jobid={name}{job}"),
            (MPICH, "PMI_KVSNAME={name}{job}"),
            // A rank's input is a socket to the test, as that descriptor is to MPICH's launcher.
            (MPICH, "PMI_FD=0 SLURM_STEP_ID={job}"),
            (SLURM, "SLURM_JOB_ID={name}{job} SLURM_STEP_ID=0"),
            (SLURM, "SLURM_JOB_ID={name} SLURM_STEP_ID={job}"),
        ],
        |me, _| {
            let mut group = Group::from_env().unwrap();
            assert_eq!((group.rank(), group.size()), (me.rank, 2));
            let job: u8 = env::var("JOB").unwrap().parse().unwrap();
            let mut sum = [job];
            group.all_reduce(&mut sum, Op::Sum).unwrap();
            assert_eq!(sum, [2 * job]);
        },
        |job, (launcher, apart)| {
            finish([(0, "1"), (0, "2"), (1, "2"), (1, "1")].map(|(rank, number)| {
                let apart = apart.replace("{job}", number);
                let mut process = launch(&job, rank, &format!("{launcher} {apart} JOB={number}"));
                if rank == 0 {
                    process.await_admission();
                }
                process
            }));
        },
    );
}

#[test]
fn an_environment_that_gives_no_group_on_one_host_is_refused_with_the_reason() {
    each_case(
        [
            ("", "", "no launcher"),
            ("RANK=0", "MASTER_PORT={name}", "WORLD_SIZE"),
            (TORCHRUN, "", "MASTER_PORT"),
            (TORCHRUN, "MASTER_PORT={name} RANK=first", "first"),
            (TORCHRUN, "MASTER_PORT={name} RANK=2", "no rank 2"),
            (TORCHRUN, "MASTER_PORT={name} WORLD_SIZE=4", "hosts"),
            (OPEN_MPI, "PMIX_NAMESPACE={name} OMPI_COMM_WORLD_LOCAL_SIZE=1", "hosts"),
            (MPICH, "PMI_KVSNAME={name} MPI_LOCALNRANKS=1", "hosts"),
            (SLURM, "SLURM_JOB_ID={name} SLURM_NNODES=2", "hosts"),
        ],
        |_, (.., reason)| {
            assert_fails!(Group::from_env(), Error::Invalid(text) if text.contains(reason));
        },
        |job, (launcher, rest, _)| finish([launch(&job, 0, &format!("{launcher} {rest}"))]),
    );
}
