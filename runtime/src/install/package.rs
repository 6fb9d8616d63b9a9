//! The name of an npm package, with the version that is wanted.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(try_from = "String", into = "String")]
pub struct Package {
    pub(super) name: String,
    /// A version, a range or a tag.
    pub(super) version: String,
}

impl Package {
    /// Whether it names one version, and not a range or a tag.
    pub fn is_pinned(&self) -> bool {
        let numbers = self.version.split('-').next().unwrap_or_default().split('.');
        matches!(Vec::from_iter(numbers.map(str::parse::<u64>))[..], [Ok(_), Ok(_), Ok(_)])
            && !self.version.contains(' ')
    }

    pub fn at(&self, version: &str) -> Result<Self, String> {
        format!("{}@{version}", self.name).parse()
    }
}

impl FromStr for Package {
    type Err = String;

    /// npm would also take a path, a URL or an option here.
    fn from_str(text: &str) -> Result<Self, String> {
        let (name, version) =
            text.rsplit_once('@').filter(|(name, _)| !name.is_empty()).unwrap_or((text, "latest"));
        let is_made_of = |text: &str, more: &str| {
            !text.is_empty()
                && !text.starts_with(['.', '-'])
                && text.chars().all(|c| c.is_ascii_alphanumeric() || more.contains(c))
        };
        let parts = name
            .strip_prefix('@')
            .and_then(|name| name.split_once('/'))
            .map_or([name; 2], Into::into);
        match parts.iter().all(|part| is_made_of(part, "-._")) && is_made_of(version, "-.+^~<>=*| ")
        {
            true => Ok(Self { name: name.into(), version: version.into() }),
            false => Err(format!(
                "{text:?} is not a package with a version, a range or a tag, as in name@1.2.3"
            )),
        }
    }
}

impl TryFrom<String> for Package {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Package> for String {
    fn from(package: Package) -> Self {
        package.to_string()
    }
}

impl fmt::Display for Package {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}@{}", self.name, self.version)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_package_of_a_registry_is_one() {
        for (text, expected) in
            [("a", "a@latest"), ("@s/a", "@s/a@latest"), ("@s/a.js@^1.2", "@s/a.js@^1.2")]
        {
            assert_eq!(text.parse::<Package>().unwrap().to_string(), expected);
        }
        for text in [
            "",
            "@",
            "a@",
            "--global",
            "./a",
            "user/repo",
            "a@file:..",
            "a@..",
            "@s/../a",
            "https://x.test/a.tgz",
        ] {
            assert!(text.parse::<Package>().is_err(), "{text}");
        }
    }
}
