//! Takes the code out of a README, so that what users copy is what is tested.

use crate::Result;

/// The first block that is fenced as `language`.
pub(super) fn code<'a>(readme: &'a str, language: &str) -> Result<&'a str> {
    let rest = readme.split_once(&format!("\n```{language}\n"));
    let block = rest.and_then(|(_, rest)| rest.split_once("\n```"));
    Ok(block.ok_or(format!("the README has no block of {language}"))?.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_whole_block_of_the_language_is_taken() {
        let readme = "# a\n```toml\nb\n```\n```rust\nc\nd\n```\n```rust\ne\n```\n```sh\nf\n";
        assert_eq!(code(readme, "rust").unwrap(), "c\nd");
        assert!(code(readme, "python").is_err() && code(readme, "sh").is_err());
    }
}
