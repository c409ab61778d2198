//! Spill directories, and the ways to and from them.

use tiered_storage::{
    Error, Tier,
    testing::{Io, IoFaults},
};

use crate::fixture::{Fixture, MIB};

#[test]
fn injected_failures_are_errors_and_short_calls_are_not() {
    for direct_io in [true, false] {
        let faults = IoFaults::new();
        let it = Fixture::with(8 * MIB, 0, |it| it.direct_io(direct_io).io_faults(&faults));
        let buffer = it.filled(3 * MIB + 5, 1);
        faults.fail_nth(Io::Write, 2);
        assert!(matches!(buffer.move_to(Tier::File).wait(), Err(Error::Io { .. })));
        buffer.move_to(Tier::File).wait().unwrap();
        faults.fail_nth(Io::Read, 1);
        assert!(matches!(buffer.read(&it.stream), Err(Error::Io { .. })));
        it.assert_holds(&buffer, 1);
        assert_eq!(faults.injected(), 2);

        faults.shorten_randomly(Io::Read, 2, 1);
        faults.shorten_randomly(Io::Write, 2, 2);
        for seed in 2..6 {
            it.assert_holds(&it.filled_in(Tier::File, 3 * MIB + 5, seed), seed);
        }
        assert!(faults.injected() > 10);
    }
}
