//! Moves between file and device that the device makes itself.

use std::fs;

use device_backend::testing::{Ability, Call, Faults, pattern, skip};
use tiered_storage::{
    Device, Error, FallbackKind, Store, Tier,
    testing::{Io, IoFaults},
};

use crate::fixture::{Fixture, MIB, Outcome, scratch};

const LEN: usize = 3 * MIB + 77;

fn direct() -> (Fixture, IoFaults) {
    let ring = IoFaults::new();
    (Fixture::with(8 * MIB, 8 * MIB, |it| it.device_direct(true).io_faults(&ring)), ring)
}

#[test]
fn spills_loads_and_spans_skip_the_ring_or_say_why_not() -> Outcome {
    let (it, ring) = direct();
    let (buffer, path) = (it.filled_in(Tier::File, LEN, 1), it.dir.path().join("mine"));
    let spans =
        it.store.scatter([&buffer], vec![it.pieces(&[0; LEN], 70_001)], &it.stream).wait()?;
    assert!(it.joined(&spans[0]) == pattern(LEN, 1));
    it.assert_holds(&buffer, 1);
    fs::write(&path, pattern(LEN, 2))?;
    let lent = it.store.lend_file(&path, [0..1, 5..LEN as u64])?;
    assert!(it.contents(&lent[1]) == pattern(LEN, 2)[5..]);
    fs::write(&path, "changed")?;
    assert!(matches!(lent[0].read(&it.stream), Err(Error::FileChanged { .. })));

    let through_ring = ring.calls(Io::Read) + ring.calls(Io::Write);
    if it.took(FallbackKind::Ring) {
        assert!(through_ring > 0);
        skip(format_args!("only the fallback ran: {:?}", it.store.stats().fallbacks()));
    } else {
        assert_eq!((through_ring, it.used()[1]), (0, 0));
    }
    Ok(())
}

#[test]
fn what_has_a_checksum_still_goes_through_the_ring_and_what_has_none_may() -> Outcome {
    let (it, ring) = direct();
    let (checked, unchecked) = (it.filled_in(Tier::Host, LEN, 1), it.filled_in(Tier::File, LEN, 2));
    checked.move_to(Tier::File).wait()?;
    let before = it.faults.calls(Call::DirectIo);
    it.assert_holds(&checked, 1);
    assert!(*unchecked.read_host()? == pattern(LEN, 2));
    assert_eq!((it.faults.calls(Call::DirectIo), ring.calls(Io::Read)), (before, 8));
    Ok(())
}

#[test]
fn a_call_that_fails_is_made_good_by_the_ring() {
    let (it, ring) = direct();
    it.faults.fail_nth(Call::DirectIo, 2);
    let rewritten = it.filled_in(Tier::File, LEN, 1);
    let reread = it.filled_in(Tier::File, LEN, 2);
    it.faults.fail_nth(Call::DirectIo, 2);
    it.assert_holds(&reread, 2);
    it.assert_holds(&rewritten, 1);
    assert!(it.took(FallbackKind::Ring) && ring.calls(Io::Write) >= 4 && ring.calls(Io::Read) == 8);
}

#[test]
fn a_device_without_the_ability_uses_the_ring_and_says_so() -> Outcome {
    let ((device, faults), dir) = (Faults::wrap(&Device::auto()?), scratch());
    faults.hide(Ability::DirectIo);
    let builder = Store::builder(&device).device_budget(4 << 20).spill_dir(dir.path());
    let (store, stream) = (builder.device_direct(true).build()?, device.stream()?);
    let (buffer, mut bytes) = (store.buffer(LEN)?, vec![0; LEN]);
    stream.write(&mut buffer.write(&stream)?, &pattern(LEN, 1))?;
    buffer.move_to(Tier::File).wait()?;
    stream.read(&buffer.read(&stream)?, &mut bytes)?;
    assert!(bytes == pattern(LEN, 1));
    assert!(store.stats().fallbacks().iter().any(|it| it.kind() == FallbackKind::Ring));
    Ok(())
}
