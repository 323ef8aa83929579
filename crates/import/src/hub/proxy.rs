//! Which proxy a request goes through. `ureq` on its own would put `ALL_PROXY` before
//! `HTTPS_PROXY`, and go round a proxy whose address it cannot parse.

use anyhow::{Context, Result};
use hyper_util::client::proxy::matcher::Matcher;
use ureq::Proxy;
use ureq::http::Uri;

pub struct Proxies {
    /// The variable that names it, and its value.
    http: Option<(&'static str, String)>,
    https: Option<(&'static str, String)>,
    no_proxy: String,
}

impl Proxies {
    pub fn new(variable: impl Fn(&str) -> Option<String>) -> Self {
        let first = |names: &[[&'static str; 2]]| {
            names.iter().flatten().find_map(|&name| Some((name, variable(name)?)))
        };
        let http = ["http_proxy", "HTTP_PROXY"];
        let all = ["all_proxy", "ALL_PROXY"];
        Self {
            http: first(&[http, all]),
            https: first(&[["https_proxy", "HTTPS_PROXY"], all, http]),
            no_proxy: first(&[["no_proxy", "NO_PROXY"]]).unwrap_or_default().1,
        }
    }

    /// With the variable that names it.
    pub fn choose(&self, url: &Uri) -> Result<Option<(&'static str, Proxy)>> {
        let named = if url.scheme_str() == Some("https") { &self.https } else { &self.http };
        let Some((name, address)) = named.as_ref().filter(|_| !self.is_exempt(url)) else {
            return Ok(None);
        };
        // As in Hugging Face's client, the proxy looks the host up: this machine may be unable to.
        let proxy = Proxy::new(&address.replacen("socks5://", "socks5h://", 1));
        // The address may hold a password, so it is not shown.
        let proxy = proxy.with_context(|| {
            format!("{name} is not a proxy's URL, such as http://HOST:PORT or socks5://HOST:PORT")
        })?;
        Ok(Some((name, proxy)))
    }

    fn is_exempt(&self, url: &Uri) -> bool {
        // The matcher's `*` covers no addresses, and it reads no `*.domain`.
        let list = self.no_proxy.replace("*.", ".");
        list.trim() == "*"
            || Matcher::builder().all("http://proxy").no(list).build().intercept(url).is_none()
    }
}
