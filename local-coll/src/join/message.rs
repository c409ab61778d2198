//! What a guest and the host say to each other.

use crate::MAX_RANKS;

/// `mlj` and the version of the handshake, and of the memory that it hands over.
const MAGIC: [u8; 4] = *b"mlj\x01";

pub(super) const LEN: usize = 7;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Word {
    /// From a guest, about itself.
    Hello,
    /// From a guest that gives up, which the host would else take for dead.
    Goodbye,
    /// From the host, about itself, with the descriptors.
    Welcome,
    RankTaken,
    /// About a rank that gave another size than this guest.
    OtherSize,
    /// From the host, to a guest whose message it couldn't read.
    OtherVersion,
}

const WORDS: [Word; 6] = {
    use Word::*;
    [Hello, Goodbye, Welcome, RankTaken, OtherSize, OtherVersion]
};

/// `rank` is below `size`, which is at most [`MAX_RANKS`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Message {
    pub(super) word: Word,
    pub(super) rank: usize,
    pub(super) size: usize,
}

impl Message {
    pub(super) fn encode(self) -> [u8; LEN] {
        const { assert!(MAX_RANKS == 256) };
        let ([a, b, c, d], byte) = (MAGIC, crate::transport::shm::control::byte);
        [a, b, c, d, self.word as u8, byte(self.rank), byte(self.size - 1)]
    }

    pub(super) fn decode(bytes: &[u8]) -> Option<Self> {
        let &[word, rank, last] = bytes.strip_prefix(&MAGIC)? else { return None };
        let (word, size) = (*WORDS.get(usize::from(word))?, usize::from(last) + 1);
        (rank <= last).then_some(Self { word, rank: rank.into(), size })
    }
}

#[cfg(test)]
mod tests {
    use device_backend::testing::fuzz;

    use super::*;

    #[test]
    fn a_mutated_message_is_refused_or_is_what_a_rank_would_send() {
        let samples = WORDS.map(|word| Message { word, rank: 2, size: 4 }.encode());
        fuzz::bytes(&samples, |bytes| {
            let Some(message) = Message::decode(bytes) else { return false };
            assert!(message.rank < message.size && message.size <= MAX_RANKS);
            assert_eq!(message.encode(), bytes);
            true
        });
    }
}
