//! One TLS set-up for every client in the crate.

use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{self, WebPkiSupportedAlgorithms};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
};
use std::sync::Arc;

/// Leaves alone a provider that the embedding program has chosen.
pub fn install_provider() {
    let _ = crypto::aws_lc_rs::default_provider().install_default();
}

/// How much of a server's certificate is checked. Only PostgreSQL's `sslmode` asks for less than all.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verify {
    ChainAndName,
    Chain,
    Nothing,
}

/// Trusts the certificates in `roots`, or else the system's. All arguments are PEM.
pub fn client_config(
    roots: Option<&[u8]>,
    identity: Option<(Vec<u8>, Vec<u8>)>,
    verify: Verify,
) -> Result<ClientConfig, String> {
    let provider = Arc::new(crypto::aws_lc_rs::default_provider());
    let mut trusted = RootCertStore::empty();
    match roots {
        Some(pem) => trusted.add_parsable_certificates(certificates(pem)?),
        None if verify == Verify::Nothing => (0, 0),
        None => trusted.add_parsable_certificates(rustls_native_certs::load_native_certs().certs),
    };
    let verifier = Verifier {
        // With no root at all, a verified connection fails, and a plain one still works.
        full: WebPkiServerVerifier::builder_with_provider(trusted.into(), provider.clone())
            .build()
            .ok(),
        algorithms: provider.signature_verification_algorithms,
        verify,
    };
    let builder = ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .map_err(|error| error.to_string())?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier));
    let Some((chain, key)) = identity else { return Ok(builder.with_no_client_auth()) };
    let key = PrivateKeyDer::from_pem_slice(&key)
        .map_err(|_| "the client key is not a PEM private key")?;
    builder.with_client_auth_cert(certificates(&chain)?, key).map_err(|error| error.to_string())
}

pub fn certificates(pem: &[u8]) -> Result<Vec<CertificateDer<'static>>, String> {
    let found: Option<Vec<_>> = CertificateDer::pem_slice_iter(pem).map(Result::ok).collect();
    found
        .filter(|found| !found.is_empty())
        .ok_or_else(|| "the file holds no PEM certificate".into())
}

#[derive(Debug)]
struct Verifier {
    full: Option<Arc<WebPkiServerVerifier>>,
    algorithms: WebPkiSupportedAlgorithms,
    verify: Verify,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer,
        intermediates: &[CertificateDer],
        name: &ServerName,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        if self.verify == Verify::Nothing {
            return Ok(ServerCertVerified::assertion());
        }
        let full = self.full.as_ref().ok_or(CertificateError::UnknownIssuer)?;
        match full.verify_server_cert(certificate, intermediates, name, ocsp, now) {
            // The name is checked last, so the chain has passed.
            Err(Error::InvalidCertificate(
                CertificateError::NotValidForName | CertificateError::NotValidForNameContext { .. },
            )) if self.verify == Verify::Chain => Ok(ServerCertVerified::assertion()),
            result => result,
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        crypto::verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        crypto::verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
