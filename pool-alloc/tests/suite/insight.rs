//! Finding out where a pool's memory went.

use std::io::Write;
use std::process::{Command, Stdio};

use device_backend::testing::skip;
use pool_alloc::{BlockInfo, Error, Pool, Step, Trace};

use crate::{Outcome, device};

#[test]
fn running_out_names_the_blocks_that_are_cheapest_to_clear() -> Outcome {
    let (_turn, device, _) = device();
    let pool = Pool::device(&device).capacity(20 * 512).build()?;
    let layout =
        [("weights", 8), ("", 2), ("kv \"7\"", 1), ("", 3), ("grad", 2), ("", 2), ("tail", 2)];
    let mut blocks =
        Vec::from(layout.map(|(label, units)| (label, pool.alloc(units * 512).unwrap())));
    blocks.iter().for_each(|(label, block)| block.set_label(label));
    blocks.retain(|(label, _)| !label.is_empty());

    for (units, expected) in [(6, &["kv \"7\""][..]), (9, &["grad", "kv \"7\""]), (21, &[])] {
        let error = pool.alloc(units * 512).unwrap_err();
        let Error::OutOfMemory { free: 3584, largest_hole: 1536, in_the_way, .. } = &error else {
            panic!("{error}")
        };
        assert!(
            in_the_way.iter().filter_map(BlockInfo::label).eq(expected.iter().copied()),
            "{error}"
        );
        assert!(
            expected.iter().all(|label| error.to_string().contains(&format!("{label:?} of"))),
            "{error}"
        );
    }
    drop(blocks);
    let _next = pool.alloc(1)?;
    assert_eq!(pool.snapshot().blocks()[0].label(), None, "a label outlived its block");
    assert_eq!((pool.stats().peak(), pool.stats().peak_blocks()), (20 * 512, 7));
    pool.reset_peaks();
    assert_eq!((pool.stats().peak(), pool.stats().peak_blocks()), (512, 1));
    Ok(())
}

#[test]
fn a_snapshot_is_a_pickle_with_the_viewers_fields() -> Outcome {
    const SCRIPT: &str = "
import pickle, sys
snapshot = pickle.load(sys.stdin.buffer)
[segment], [events] = snapshot['segments'], snapshot['device_traces']
base = segment['address']
names = lambda it: [frame['name'] for frame in it['frames']]
print(base, segment['total_size'], segment['allocated_size'])
print(ascii([(b['address'] - base, b['size'], b['requested_size'], b['state'], names(b)) for b in segment['blocks']]))
print(ascii([(e['action'], e['addr'] - base, e['size'], names(e)) for e in events]))";
    let (_turn, device, _) = device();
    let pool = Pool::device(&device).capacity(4096).build()?;
    let first = pool.alloc(1)?;
    pool.start_recording();
    let second = pool.alloc(1000)?;
    second.set_label("k\u{e9}\n");
    drop(first);

    let mut python = Command::new("python3");
    let Ok(mut python) =
        python.args(["-c", SCRIPT]).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()
    else {
        skip("there is no python3");
        return Ok(());
    };
    python.stdin.take().ok_or("no pipe")?.write_all(&pool.snapshot().to_pickle())?;
    let expected = format!(
        "{} 4096 1024\n\
         [(0, 512, 0, 'inactive', []), (512, 1024, 1000, 'active_allocated', ['k\\xe9\\n']), (1536, 2560, 0, 'inactive', [])]\n\
         [('alloc', 0, 512, []), ('alloc', 512, 1024, ['k\\xe9\\n']), ('free_requested', 0, 512, []), ('free_completed', 0, 512, [])]\n",
        pool.regions()[0].base()
    );
    assert_eq!(String::from_utf8(python.wait_with_output()?.stdout)?, expected);
    Ok(())
}

#[test]
fn a_recorded_trace_survives_its_text_and_fits_the_pool_that_its_replay_finds() -> Outcome {
    let (_turn, device, _) = device();
    let workload = |pool: &Pool| {
        let (mut rng, mut live) = (fastrand::Rng::with_seed(1), Vec::new());
        for _ in 0..2000 {
            live.push(pool.alloc(rng.usize(1..100_000))?);
            while live.len() > rng.usize(10..60) {
                live.swap_remove(rng.usize(..live.len()));
            }
        }
        Ok::<_, Error>(live)
    };
    let pool = Pool::device(&device).capacity(64 << 20).build()?;
    assert!(pool.stop_recording().is_none());
    pool.start_recording();
    let _live = workload(&pool)?;
    let trace = pool.stop_recording().ok_or("it was recording")?;
    assert_eq!((trace.len(), trace.live_peak(512)?), (2000, pool.stats().peak()));
    assert_eq!(trace.to_string().parse::<Trace>()?, trace);

    let (smallest, step) = (trace.smallest_pool(512)?, trace.live_peak(512)? / 200);
    let completes =
        |capacity| workload(&Pool::device(&device).capacity(capacity).build().unwrap()).is_ok();
    assert!(completes(smallest) && !completes(smallest - step));
    Ok(())
}

#[test]
fn a_traces_text_may_come_from_a_spreadsheet_but_must_make_sense() -> Outcome {
    let plain: Trace = "start,end,bytes\n0,2,7\n2,3,9\n".parse()?;
    assert!(matches!(
        Vec::from_iter(plain.steps())[..],
        [
            Step::Alloc { block: 0, len: 7, .. },
            Step::Free { block: 0, .. },
            Step::Alloc { block: 1, len: 9, .. },
            Step::Free { block: 1, .. }
        ]
    ));
    for saved in [
        "\u{feff}start,end,bytes\r\n0,2,7\r\n\r\n2,3,9\r\n,,\r\n",
        "\"Start\";\"End\";\"Bytes\"\r\"0\"; 2;7\r2;3;9;",
        "name,bytes,start,end\n\"a, b\",7,0,2\nc,9,2,3",
        "start,end,bytes,note\n0,2,7,\"two\nlines\"\n2,3,9,5\" disk",
        "sep=;\nRun 7, warm\n\nstart; \"end\";bytes\n0.0;2.0;7.0\n2;3;9",
    ] {
        assert_eq!(saved.parse::<Trace>()?, plain, "{saved:?}");
    }
    for (text, says) in [
        ("", "line 1 of the trace: the header"),
        ("0,1,2", "lacks start"),
        ("start,end,bytes\n\n1,1,5", "line 3 of the trace: the end, 1, isn't after"),
        ("start,end,bytes\n1,2", "bytes is \"\""),
        ("start,end,bytes\n1,2,1,024", "it has 4 cells"),
        ("start,end,bytes\n1,2,1.2E+10", "not a whole number"),
        ("start,end,bytes\n1,2,1.000", "not a whole number"),
        ("start,end,bytes\r\n\r\n1,2,3\r\nx,2,3", "line 4 of the trace: start is"),
        ("title\rstart,end\r1,2", "line 2 of the trace: the header"),
        ("start,end,bytes,note\n1,2,3,\"a\n4,5,6,b\n", "line 2 of the trace: a quote is never"),
    ] {
        let error = text.parse::<Trace>().unwrap_err();
        assert!(error.to_string().contains(says), "{error}");
    }
    let huge: Trace = format!("start,end,bytes\n0,1,{0}\n0,1,{0}", u64::MAX).parse()?;
    assert!(huge.smallest_pool(512).is_err() && plain.smallest_pool(3).is_err());
    assert_eq!(Trace::default().smallest_pool(512)?, 0);
    Ok(())
}
