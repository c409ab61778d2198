//! How ranks meet in a store that may hold an earlier job's records.
//!
//! Rank 0 keeps the *list*, under a new random token. Each other rank answers the token that it finds
//! with an *entry*, which has a random number of its own. Rank 0 enters only entries that answer its
//! token, and a rank believes only a list that has its entry. So nothing old is taken for new.

#[cfg(test)]
mod tests;

use std::cell::RefCell;

use super::{
    Deadline, Store, note,
    store::{GoOn, briefly, poll},
};
use crate::{
    Error, Result, Route,
    error::require,
    names::{is_digest, unique},
};

const LIST: &str = "ranks";
const ROUTES: [Option<Route>; 3] = [None, Some(Route::SharedMemory), Some(Route::Network)];

fn info_of(rank: usize) -> String {
    format!("rank-{rank}")
}

/// What a rank says of itself.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct RankInfo {
    number: u128,
    size: usize,
    /// A digest.
    host: String,
    route: Option<Route>,
}

impl RankInfo {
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
            // Rank 0 copies it into the list, where a line break would shift the later ranks.
            host: words.next().filter(|host| is_digest(host))?.into(),
            route: *ROUTES.get(words.next()?.parse::<usize>().ok()?)?,
        })
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct RankList {
    pub(crate) token: u128,
    /// Whether all entries were there at once.
    is_complete: bool,
    /// An entry stays when its rank gives up, so that a timeout names those that never came.
    infos: Vec<Option<RankInfo>>,
}

impl RankList {
    /// Waits until all ranks have come, and leaves nothing in the store.
    pub(crate) fn gather(
        store: &Store,
        (rank, info): (usize, RankInfo),
        deadline: Deadline,
        is_called_off: &dyn Fn() -> bool,
    ) -> Result<Self> {
        let missing = RefCell::new(if rank == 0 { (1..info.size).collect() } else { vec![0] });
        let go_on = || match is_called_off() {
            true => Err(Error::Left { rank }),
            false => deadline.check(|| missing.borrow().clone()),
        };
        let attendance = Gathering { store, rank, info, missing: &missing, go_on: &go_on };
        let list = if rank == 0 { attendance.keep() } else { attendance.answer() };
        store.remove(&if rank == 0 { LIST.into() } else { info_of(rank) });
        list
    }

    /// The route, and the ranks that share memory with `rank`, which is one of them.
    pub(crate) fn route(&self, rank: usize) -> Result<(Route, Vec<usize>)> {
        let infos: Vec<_> = self.infos.iter().flatten().collect();
        let own = infos[rank];
        if let Some(other_rank) = infos.iter().position(|info| info.route != own.route) {
            let [call, other_call] = [own, infos[other_rank]].map(|info| match info.route {
                Some(route) => format!("join through {route}"),
                None => "join by any route".into(),
            });
            return Err(Error::Mismatch { rank, call, other_rank, other_call });
        }
        let (near, far): (Vec<_>, Vec<_>) =
            (0..infos.len()).partition(|&other| infos[other].host == own.host);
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
        let infos = self.infos.iter().map(|info| info.as_ref().map_or("-".into(), RankInfo::write));
        format!("{} {}\n{}", self.token, self.is_complete, infos.collect::<Vec<_>>().join("\n"))
    }

    fn read(record: &str) -> Option<Self> {
        let mut lines = record.lines();
        let (token, is_complete) = lines.next()?.split_once(' ')?;
        let infos = lines.map(RankInfo::read).collect();
        Some(Self { token: token.parse().ok()?, is_complete: is_complete.parse().ok()?, infos })
    }

    fn never_came(&self) -> Vec<usize> {
        (0..self.infos.len()).filter(|&rank| self.infos[rank].is_none()).collect()
    }

    fn check_sizes(&self, rank: usize, size: usize) -> Result<()> {
        let mut sizes =
            (0..).zip(&self.infos).filter_map(|(r, info)| Some((r, info.as_ref()?.size)));
        sizes.find(|other| other.1 != size).map_or(Ok(()), |(other_rank, other_size)| {
            Err(Error::SizeMismatch { rank, size, other_rank, other_size })
        })
    }
}

struct Gathering<'a> {
    store: &'a Store,
    rank: usize,
    info: RankInfo,
    /// Whom a timeout would name.
    missing: &'a RefCell<Vec<usize>>,
    go_on: GoOn<'a>,
}

impl Gathering<'_> {
    fn keep(&self) -> Result<RankList> {
        let mut list =
            RankList { token: unique(), is_complete: false, infos: vec![None; self.info.size] };
        list.infos[0] = Some(self.info.clone());
        let mut shown = None;
        let called = poll(self.go_on, || {
            let absent = self.collect(&mut list, self.go_on)?;
            list.is_complete = absent.is_empty();
            self.missing
                .replace(Some(list.never_came()).filter(|all| !all.is_empty()).unwrap_or(absent));
            if list.is_complete {
                // Whoever still had to read an earlier group's has now come to this one.
                self.store.remove(note::KEY);
            }
            if shown.as_ref() != Some(&list) || self.is_lost(LIST)? {
                self.store.set(LIST, &shown.insert(list.clone()).write(), self.go_on)?;
            }
            list.check_sizes(0, self.info.size).map(|()| list.is_complete.then_some(()))
        });
        // A rank removes its entry once it has read how the meeting ended. If it joins again at once,
        // it answers this list with another.
        let await_readers = |go_on: GoOn<'_>| {
            poll(go_on, || {
                let mut now = list.clone();
                let absent = self.collect(&mut now, go_on)?;
                let reads = |&r: &usize| !absent.contains(&r) && now.infos[r] == list.infos[r];
                self.missing.replace((1..self.info.size).filter(reads).collect());
                Ok(self.missing.borrow().is_empty().then_some(()))
            })
        };
        match called {
            Ok(()) => await_readers(self.go_on)?,
            Err(Error::SizeMismatch { .. }) => _ = await_readers(&briefly()),
            Err(_) => {}
        }
        called.map(|()| list)
    }

    /// An earlier join of this rank's, which was called off, may remove a record of this one's.
    fn is_lost(&self, key: &str) -> Result<bool> {
        Ok(self.store.get(key, self.go_on)?.is_none())
    }

    /// Enters the entries that answer the list, and returns the ranks that have none.
    fn collect(&self, list: &mut RankList, go_on: GoOn<'_>) -> Result<Vec<usize>> {
        let (answer, mut absent) = (format!("{}\n", list.token), Vec::new());
        for rank in 1..self.info.size {
            let record = self.store.get(&info_of(rank), go_on)?;
            match record.and_then(|record| RankInfo::read(record.strip_prefix(&answer)?)) {
                None => absent.push(rank),
                info => list.infos[rank] = info,
            }
        }
        Ok(absent)
    }

    fn answer(&self) -> Result<RankList> {
        let (Self { store, rank, info, go_on, .. }, mut answered) = (self, None);
        poll(*go_on, || {
            let Some(list) = store.get(LIST, *go_on)?.and_then(|it| RankList::read(&it)) else {
                return Ok(None);
            };
            if answered.replace(list.token) != Some(list.token) || self.is_lost(&info_of(*rank))? {
                // A join that was called off must not take the place of the one that follows it.
                go_on()?;
                store.set(&info_of(*rank), &format!("{}\n{}", list.token, info.write()), *go_on)?;
            }
            if list.infos.get(*rank).and_then(Option::as_ref) != Some(info) {
                return Ok(None);
            }
            list.check_sizes(*rank, info.size)?;
            let never_came = list.never_came();
            let is_whole = never_came.is_empty() && list.infos.len() == info.size;
            self.missing.replace(if never_came.is_empty() { vec![0] } else { never_came });
            Ok((list.is_complete && is_whole).then_some(list))
        })
    }
}
