//! Pending calls beside a thread that allocates and frees, and so takes the driver lock.

use std::thread;

use device_backend::{driver_lock, testing::ApplicationLock};
use local_coll::{DType, Op};
use pool_alloc::Pool;

use crate::{
    BRIEF, LARGE,
    cluster::{Node, each_cluster, eventually, soon},
    job::{ask, finish, hear_all, tell_all},
    side::{assert_message, download, ends, upload},
};

/// Rank 1 does its part only once rank 0 has allocated, freed and trimmed beside its pending call.
#[test]
fn a_thread_allocates_frees_and_trims_beside_a_pending_call_and_the_frees_follow() {
    each_cluster(
        [false, true],
        |me, &is_installed| {
            if is_installed {
                driver_lock::install(ApplicationLock::default()).unwrap();
            }
            let node = Node::new(me);
            let (mut group, [_, side]) = (node.join(), node.sides());
            let (stream, (sender, receiver)) = (node.stream.clone(), ends(&group, "key"));
            let mut data = upload(&stream, &vec![0; LARGE]);
            let sum = move |group: &mut local_coll::Group, data: &mut _| {
                group.on(&stream).all_reduce(data, DType::U8, Op::Max)
            };
            sum(&mut group, &mut data).unwrap();
            match me.rank {
                0 => data = receiver.recv_device_async(data, &node.stream).wait().unwrap().1,
                _ => {
                    side.send(&sender, LARGE, 0).unwrap();
                    ask("waiting");
                    side.send(&sender, LARGE, 1).unwrap();
                    ask("waiting");
                    return sum(&mut group, &mut data).unwrap();
                }
            }

            let pool = Pool::device(&node.device).capacity(0).grow_to(1 << 30).build().unwrap();
            let (other, before) = (node.device.stream().unwrap(), node.faults.device_bytes());
            let churn = || {
                for _ in 0..5 {
                    thread::sleep(BRIEF / 5);
                    drop((
                        pool.alloc_on(4 << 20, &other).unwrap(),
                        node.device.pinned(4096).unwrap(),
                    ));
                    drop(node.device.alloc(1 << 20).unwrap());
                    other.synchronize().unwrap();
                    pool.drain();
                    assert!(pool.trim() > 0);
                }
            };
            let receive = receiver.recv_device_async(data, &node.stream);
            soon(churn);
            assert!(!receive.is_done());
            ask("churned");
            let (spec, data) = receive.wait().unwrap();
            eventually(|| node.faults.device_bytes() <= before);

            let collective = group.submit(data, sum);
            soon(churn);
            assert!(!collective.is_done());
            ask("churned");
            let data = collective.wait().unwrap();
            eventually(|| node.faults.device_bytes() <= before);
            assert_message((spec, download(&node.stream, &data)), LARGE, 1);
        },
        |cluster, _| {
            let mut ranks = cluster.start_all("ab");
            for _ in 0..2 {
                hear_all(&mut ranks);
                tell_all(&mut ranks);
            }
            finish(ranks);
        },
    );
}
