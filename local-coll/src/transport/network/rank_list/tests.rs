//! A rendezvous that holds mutated records.

use std::{
    cell::Cell,
    io,
    pin::Pin,
    task::{Context, Waker},
};

use device_backend::testing::fuzz;

use super::*;
use crate::{Rendezvous, async_trait, names::digest, transport::network::store::MAGIC};

const SIZE: usize = 3;
const TOKEN: u128 = 77;

/// Has the same record under every key.
struct Stuck(String);

#[async_trait]
impl Rendezvous for Stuck {
    async fn set(&self, _: &str, _: &[u8]) -> io::Result<()> {
        Ok(())
    }

    async fn get(&self, _: &str) -> io::Result<Option<Vec<u8>>> {
        Ok(Some([MAGIC, &self.0].concat().into()))
    }

    async fn remove(&self, _: &str) -> io::Result<()> {
        Ok(())
    }

    fn spawn(&self, mut task: Pin<Box<dyn Future<Output = ()> + Send>>) {
        assert!(task.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_ready());
    }
}

fn info(rank: usize) -> RankInfo {
    RankInfo {
        number: 10 + rank as u128,
        size: SIZE,
        host: digest(["here", "there"][rank / 2]),
        route: None,
    }
}

fn list() -> RankList {
    RankList { token: TOKEN, is_complete: true, infos: (0..SIZE).map(info).map(Some).collect() }
}

/// Lets `rank` take one look at the record.
fn attend<T>(rank: usize, record: &str, look: impl FnOnce(&Gathering<'_>) -> T) -> T {
    let (store, missing) = (&Store::new(Stuck(record.into())), &RefCell::default());
    let was_asked = Cell::new(false);
    let go_on = &|| if was_asked.replace(true) { Err(Error::Left { rank }) } else { Ok(()) };
    look(&Gathering { store, rank, info: info(rank), missing, go_on })
}

#[test]
fn a_mutated_list_is_refused_or_has_every_rank_and_our_own_info() {
    fuzz::text(&[list().write()], |record| {
        if let Some(list) = RankList::read(record) {
            assert_eq!(RankList::read(&list.write()), Some(list));
        }
        let Ok(list) = attend(1, record, |it| it.answer()) else { return false };
        assert_eq!(list.infos.iter().flatten().filter(|info| info.size == SIZE).count(), SIZE);
        assert_eq!((list.infos.len(), &list.infos[1]), (SIZE, &Some(info(1))));
        if let Ok((_, near)) = list.route(1) {
            assert!(near.contains(&1) && near.iter().all(|&rank| rank < SIZE));
        }
        true
    });
}

#[test]
fn a_mutated_info_is_refused_or_leaves_a_list_that_all_ranks_read_alike() {
    fuzz::text(&[format!("{TOKEN}\n{}", info(1).write())], |record| {
        let mut list = list();
        let absent = attend(0, record, |it| it.collect(&mut list, it.go_on)).unwrap();
        assert_eq!(RankList::read(&list.write()).as_ref(), Some(&list));
        absent.is_empty() && list.check_sizes(0, SIZE).and_then(|()| list.route(0)).is_ok()
    });
}

#[test]
fn a_info_whose_host_is_no_digest_is_refused() {
    for host in ["", "a\nb", &"a".repeat(1 << 16)] {
        assert_eq!(RankInfo::read(&RankInfo { host: host.into(), ..info(1) }.write()), None);
    }
}
