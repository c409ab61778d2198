//! A rendezvous that holds mutated records.

use std::{
    cell::Cell,
    io,
    pin::Pin,
    task::{Context, Waker},
};

use device_backend::testing::fuzz;

use super::*;
use crate::{Rendezvous, async_trait, names::digest, network::store::MAGIC};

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

fn card(rank: usize) -> Card {
    Card {
        number: 10 + rank as u128,
        size: SIZE,
        host: digest(["here", "there"][rank / 2]),
        route: None,
    }
}

fn roll() -> Roll {
    Roll { token: TOKEN, is_complete: true, cards: (0..SIZE).map(card).map(Some).collect() }
}

/// Lets `rank` take one look at the record.
fn attend<T>(rank: usize, record: &str, look: impl FnOnce(&Attendance<'_>) -> T) -> T {
    let (store, missing) = (&Store::new(Stuck(record.into())), &RefCell::default());
    let was_asked = Cell::new(false);
    let go_on = &|| if was_asked.replace(true) { Err(Error::Left { rank }) } else { Ok(()) };
    look(&Attendance { store, rank, card: card(rank), missing, go_on })
}

#[test]
fn a_mutated_roll_is_refused_or_has_every_rank_and_our_own_card() {
    fuzz::text(&[roll().write()], |record| {
        if let Some(roll) = Roll::read(record) {
            assert_eq!(Roll::read(&roll.write()), Some(roll));
        }
        let Ok(roll) = attend(1, record, |it| it.answer()) else { return false };
        assert_eq!(roll.cards.iter().flatten().filter(|card| card.size == SIZE).count(), SIZE);
        assert_eq!((roll.cards.len(), &roll.cards[1]), (SIZE, &Some(card(1))));
        if let Ok((_, near)) = roll.route(1) {
            assert!(near.contains(&1) && near.iter().all(|&rank| rank < SIZE));
        }
        true
    });
}

#[test]
fn a_mutated_card_is_refused_or_leaves_a_roll_that_all_ranks_read_alike() {
    fuzz::text(&[format!("{TOKEN}\n{}", card(1).write())], |record| {
        let mut roll = roll();
        let absent = attend(0, record, |it| it.collect(&mut roll, it.go_on)).unwrap();
        assert_eq!(Roll::read(&roll.write()).as_ref(), Some(&roll));
        absent.is_empty() && roll.check_sizes(0, SIZE).and_then(|()| roll.route(0)).is_ok()
    });
}

#[test]
fn a_card_whose_host_is_no_digest_is_refused() {
    for host in ["", "a\nb", &"a".repeat(1 << 16)] {
        assert_eq!(Card::read(&Card { host: host.into(), ..card(1) }.write()), None);
    }
}
