//! Subgroups.

use std::time::Duration;

use crate::{
    Error, Group, Result,
    call::{Call, Counts, Kind},
    memory::span::Slices,
};

impl Group {
    /// Makes a new group of the ranks that pass the same `color`, ranked by `key` and then by their
    /// rank here. This is a collective.
    ///
    /// The new group inherits this group's settings, and is otherwise independent of it. Errors from
    /// this call use the ranks of this group.
    ///
    /// To split without blocking, call it inside [`submit`](Self::submit), and pass an `Option` that
    /// receives the new group:
    ///
    /// ```
    /// # let name = format!("split-{}", std::process::id());
    /// # let mut group = local_coll::Group::builder(name, 0, 1).join()?;
    /// let pending = group.submit(None, |group, half| {
    ///     *half = Some(group.split(group.rank() % 2, 0)?);
    ///     Ok(())
    /// });
    /// let half = pending.wait()?.expect("the call succeeded"); // or `pending.await?`
    /// # assert_eq!(half.size(), 1);
    /// # Ok::<(), local_coll::Error>(())
    /// ```
    pub fn split(&mut self, color: usize, key: usize) -> Result<Group> {
        /// Extra time for the ranks of other colors. A subgroup that can't form then times out first,
        /// and its error names the missing ranks.
        const HEAD_START: Duration = Duration::from_millis(500);
        let (usual, timeout) = (self.timeout, self.timeout());
        self.call(|engine| {
            let member = engine.member().clone();
            let ((own_rank, size), call) = (member.place(), Call::plain(Kind::Split));
            let mut choices = vec![[color, key]; size];
            engine.on_host(call, Slices::in_place(&mut choices), Counts::default())?;
            let mut ranks: Vec<_> =
                (0..choices.len()).filter(|&r| choices[r][0] == color).collect();
            ranks.sort_by_key(|&rank| choices[rank][1]);
            let rank = ranks.iter().take_while(|&&rank| rank != own_rank).count();

            let name = format!("{:x}/{}/{color}", member.id(), member.host.counters.calls.get());
            let builder = Group::builder(name, rank, ranks.len()).like(&member.settings);
            // The ranks of the other colors have their shares of the cores too.
            let builder = builder.threads(member.stats().threads());
            let _watch = member.network.get().map(|network| network.watch());
            let joined =
                builder.timeout(usual).join_timeout(timeout).join_unless(&|| member.is_troubled());
            engine.allow(timeout.saturating_add(HEAD_START));
            let group = joined.map_err(|error| match error {
                Error::Timeout { missing, waited } => {
                    let missing = missing.iter().filter_map(|&rank| ranks.get(rank).copied());
                    Error::Timeout { missing: missing.collect(), waited }
                }
                // This group knows the cause already, or will when that rank misses the next step.
                // The step alone wouldn't do: a rank of another color may have announced it, and died.
                Error::Died { .. }
                | Error::Left { .. }
                | Error::PeerFailed { .. }
                | Error::Aborted { .. } => {
                    let met = engine.check_peers().and_then(|()| engine.meet(Kind::Split, None));
                    met.err().unwrap_or_else(|| error.renumbered(&ranks))
                }
                own => own,
            })?;
            // No rank returns until all have their subgroups. A rank that dropped this group sooner
            // would fail the joins of the others.
            engine.meet(Kind::Split, None).map(|()| group)
        })
    }
}
