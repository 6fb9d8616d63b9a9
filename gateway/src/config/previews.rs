//! The `[previews]` table.

use serde::Deserialize;
use url::Url;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct PreviewsTable {
    pub(super) url: Option<PreviewDomain>,
}

/// The domain below which each preview has a name. It is written as in `https://*.example.net`.
#[derive(Clone, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct PreviewDomain(Url);

impl TryFrom<String> for PreviewDomain {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let url = text
            .split_once("://*.")
            .and_then(|(scheme, rest)| format!("{scheme}://{rest}").parse::<Url>().ok());
        let is_bare =
            |url: &Url| url.as_str().trim_end_matches('/') == url.origin().ascii_serialization();
        match url.filter(is_bare) {
            Some(url) if url.scheme() == "https" && url.domain().is_some() => Ok(Self(url)),
            Some(url)
                if url.scheme() == "http"
                    && url
                        .domain()
                        .is_some_and(|name| name.rsplit('.').next() == Some("localhost")) =>
            {
                Ok(Self(url))
            }
            _ => Err("write it as https://*.DOMAIN, with no path; only *.localhost may use http"),
        }
    }
}

impl PreviewDomain {
    /// Browsers lead every name below `localhost` to their own machine.
    pub(crate) fn local(has_tls: bool, port: u16) -> Self {
        Self(
            format!("http{}://localhost:{port}", if has_tls { "s" } else { "" })
                .parse()
                .expect("it is a URL"),
        )
    }

    pub(crate) fn scheme(&self) -> &str {
        self.0.scheme()
    }

    pub(crate) fn origin(&self, label: &str) -> String {
        self.0.origin().ascii_serialization().replacen("://", &format!("://{label}."), 1)
    }

    /// Whether `host`, at any port, is this domain.
    pub(crate) fn is(&self, host: &str) -> bool {
        host.split(':')
            .next()
            .zip(self.0.domain())
            .is_some_and(|(name, own)| name.eq_ignore_ascii_case(own))
    }
}
