//! How ranks meet in a store that may hold an earlier job's records.
//!
//! Rank 0 keeps the *roll*, under a new random token. Each other rank answers the token that it finds
//! with a *card*, which has a random number of its own. Rank 0 enters only cards that answer its
//! token, and a rank believes only a roll that has its card. So nothing old is taken for new.

#[cfg(test)]
mod tests;

use std::cell::RefCell;

use super::{
    Deadline, Route, Store, note,
    store::{GoOn, briefly, poll},
};
use crate::{
    Error, Result,
    error::require,
    names::{is_digest, unique},
};

const ROLL: &str = "roll";
const ROUTES: [Option<Route>; 3] = [None, Some(Route::SharedMemory), Some(Route::Network)];

fn card_of(rank: usize) -> String {
    format!("card-{rank}")
}

/// What a rank says of itself.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Card {
    number: u128,
    size: usize,
    /// A digest.
    host: String,
    route: Option<Route>,
}

impl Card {
    pub(crate) fn new(size: usize, host: String, route: Option<Route>) -> Self {
        Self { number: unique(), size, host, route }
    }

    fn write(&self) -> String {
        let route = ROUTES.iter().take_while(|&&route| route != self.route).count();
        format!("{} {} {} {route}", self.number, self.size, self.host)
    }

    fn read(line: &str) -> Option<Self> {
        let mut words = line.split(' ');
        Some(Self {
            number: words.next()?.parse().ok()?,
            size: words.next()?.parse().ok().filter(|&size| size > 0)?,
            // Rank 0 copies it into the roll, where a line break would shift the later ranks.
            host: words.next().filter(|host| is_digest(host))?.into(),
            route: *ROUTES.get(words.next()?.parse::<usize>().ok()?)?,
        })
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Roll {
    pub(crate) token: u128,
    /// Whether all cards were there at once.
    is_complete: bool,
    /// A card stays when its rank gives up, so that a timeout names those that never came.
    cards: Vec<Option<Card>>,
}

impl Roll {
    /// Waits until all ranks have come, and leaves nothing in the store.
    pub(crate) fn call(
        store: &Store,
        (rank, card): (usize, Card),
        deadline: Deadline,
        is_called_off: &dyn Fn() -> bool,
    ) -> Result<Self> {
        let missing = RefCell::new(if rank == 0 { (1..card.size).collect() } else { vec![0] });
        let go_on = || match is_called_off() {
            true => Err(Error::Left { rank }),
            false => deadline.check(|| missing.borrow().clone()),
        };
        let attendance = Attendance { store, rank, card, missing: &missing, go_on: &go_on };
        let roll = if rank == 0 { attendance.keep() } else { attendance.answer() };
        store.remove(&if rank == 0 { ROLL.into() } else { card_of(rank) });
        roll
    }

    /// The route, and the ranks that share memory with `rank`, which is one of them.
    pub(crate) fn route(&self, rank: usize) -> Result<(Route, Vec<usize>)> {
        let cards: Vec<_> = self.cards.iter().flatten().collect();
        let own = cards[rank];
        if let Some(other_rank) = cards.iter().position(|card| card.route != own.route) {
            let [call, other_call] = [own, cards[other_rank]].map(|card| match card.route {
                Some(route) => format!("join through {route}"),
                None => "join by any route".into(),
            });
            return Err(Error::Mismatch { rank, call, other_rank, other_call });
        }
        let (near, far): (Vec<_>, Vec<_>) =
            (0..cards.len()).partition(|&other| cards[other].host == own.host);
        match (own.route, far.first()) {
            (Some(Route::Network), _) => Ok((Route::Network, vec![rank])),
            (_, None) => Ok((Route::SharedMemory, near)),
            (forced, Some(other)) => {
                require!(
                    forced.is_none(),
                    "ranks {rank} and {other} can't share memory: they are on different hosts, or \
                     differ in their user, network namespace or `dir`"
                );
                Ok((Route::Network, near))
            }
        }
    }

    fn write(&self) -> String {
        let cards = self.cards.iter().map(|card| card.as_ref().map_or("-".into(), Card::write));
        format!("{} {}\n{}", self.token, self.is_complete, cards.collect::<Vec<_>>().join("\n"))
    }

    fn read(record: &str) -> Option<Self> {
        let mut lines = record.lines();
        let (token, is_complete) = lines.next()?.split_once(' ')?;
        let cards = lines.map(Card::read).collect();
        Some(Self { token: token.parse().ok()?, is_complete: is_complete.parse().ok()?, cards })
    }

    fn never_came(&self) -> Vec<usize> {
        (0..self.cards.len()).filter(|&rank| self.cards[rank].is_none()).collect()
    }

    fn check_sizes(&self, rank: usize, size: usize) -> Result<()> {
        let mut sizes =
            (0..).zip(&self.cards).filter_map(|(r, card)| Some((r, card.as_ref()?.size)));
        sizes.find(|other| other.1 != size).map_or(Ok(()), |(other_rank, other_size)| {
            Err(Error::SizeMismatch { rank, size, other_rank, other_size })
        })
    }
}

struct Attendance<'a> {
    store: &'a Store,
    rank: usize,
    card: Card,
    /// Whom a timeout would name.
    missing: &'a RefCell<Vec<usize>>,
    go_on: GoOn<'a>,
}

impl Attendance<'_> {
    fn keep(&self) -> Result<Roll> {
        let mut roll =
            Roll { token: unique(), is_complete: false, cards: vec![None; self.card.size] };
        roll.cards[0] = Some(self.card.clone());
        let mut shown = None;
        let called = poll(self.go_on, || {
            let absent = self.collect(&mut roll, self.go_on)?;
            roll.is_complete = absent.is_empty();
            self.missing
                .replace(Some(roll.never_came()).filter(|all| !all.is_empty()).unwrap_or(absent));
            if roll.is_complete {
                // Whoever still had to read an earlier group's has now come to this one.
                self.store.remove(note::KEY);
            }
            if shown.as_ref() != Some(&roll) || self.is_lost(ROLL)? {
                self.store.set(ROLL, &shown.insert(roll.clone()).write(), self.go_on)?;
            }
            roll.check_sizes(0, self.card.size).map(|()| roll.is_complete.then_some(()))
        });
        // A rank removes its card once it has read how the meeting ended. If it joins again at once,
        // it answers this roll with another.
        let await_readers = |go_on: GoOn<'_>| {
            poll(go_on, || {
                let mut now = roll.clone();
                let absent = self.collect(&mut now, go_on)?;
                let reads = |&r: &usize| !absent.contains(&r) && now.cards[r] == roll.cards[r];
                self.missing.replace((1..self.card.size).filter(reads).collect());
                Ok(self.missing.borrow().is_empty().then_some(()))
            })
        };
        match called {
            Ok(()) => await_readers(self.go_on)?,
            Err(Error::SizeMismatch { .. }) => _ = await_readers(&briefly()),
            Err(_) => {}
        }
        called.map(|()| roll)
    }

    /// An earlier join of this rank's, which was called off, may remove a record of this one's.
    fn is_lost(&self, key: &str) -> Result<bool> {
        Ok(self.store.get(key, self.go_on)?.is_none())
    }

    /// Enters the cards that answer the roll, and returns the ranks that have none.
    fn collect(&self, roll: &mut Roll, go_on: GoOn<'_>) -> Result<Vec<usize>> {
        let (answer, mut absent) = (format!("{}\n", roll.token), Vec::new());
        for rank in 1..self.card.size {
            let record = self.store.get(&card_of(rank), go_on)?;
            match record.and_then(|record| Card::read(record.strip_prefix(&answer)?)) {
                None => absent.push(rank),
                card => roll.cards[rank] = card,
            }
        }
        Ok(absent)
    }

    fn answer(&self) -> Result<Roll> {
        let (Self { store, rank, card, go_on, .. }, mut answered) = (self, None);
        poll(*go_on, || {
            let Some(roll) = store.get(ROLL, *go_on)?.and_then(|it| Roll::read(&it)) else {
                return Ok(None);
            };
            if answered.replace(roll.token) != Some(roll.token) || self.is_lost(&card_of(*rank))? {
                // A join that was called off must not take the place of the one that follows it.
                go_on()?;
                store.set(&card_of(*rank), &format!("{}\n{}", roll.token, card.write()), *go_on)?;
            }
            if roll.cards.get(*rank).and_then(Option::as_ref) != Some(card) {
                return Ok(None);
            }
            roll.check_sizes(*rank, card.size)?;
            let never_came = roll.never_came();
            let is_whole = never_came.is_empty() && roll.cards.len() == card.size;
            self.missing.replace(if never_came.is_empty() { vec![0] } else { never_came });
            Ok((roll.is_complete && is_whole).then_some(roll))
        })
    }
}
