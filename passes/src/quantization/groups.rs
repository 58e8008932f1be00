//! The sites that are quantized together, and their weights in each scheme that they may get.

use std::collections::BTreeMap;
use std::sync::Arc;

use ndarray::{Array2, s};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use trtforge_tensor::DType;

use super::feedback::Feedback;
use super::plan::{Activations, Quantized};
use super::rounding::{Rounded, tensor_of};
use super::sites::{Fingerprint, Role};
use super::{Format, Scheme, Site, Sites, Statistics, ranges};

/// The most input channels whose correlations are kept. Their Hessian takes 1 GiB.
const LARGEST_HESSIAN: usize = 1 << 14;

/// Sites that share an input or weights. So an activation is quantized once, and weights are stored once.
pub struct Group {
    /// Each with the number of its network.
    pub sites: Vec<(usize, Site)>,
    /// Those that all its sites can have, from the narrowest.
    pub schemes: Vec<Scheme>,
    /// Set for an engine that exists already.
    pub form: Option<Form>,
}

/// What the layers of an engine fix of a group's quantization, whatever its weights.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Form {
    /// The index of its candidate. One past the last means that it stays in floats.
    pub level: usize,
    pub(super) has_offsets: bool,
    pub(super) has_factors: bool,
}

impl Form {
    pub fn of(candidates: &[Candidate], level: usize) -> Self {
        let activations =
            candidates.get(level).and_then(|chosen| chosen.weights[0].1.activations.as_ref());
        Self {
            level,
            has_offsets: activations.is_some_and(|own| own.offsets.is_some()),
            has_factors: activations.is_some_and(|own| own.factors.is_some()),
        }
    }
}

/// A group's weights in one scheme.
pub struct Candidate {
    pub scheme: Scheme,
    /// The squared error of the weights, by which a group's candidates compare.
    pub noise: f64,
    pub(super) weights: Vec<(Fingerprint, Arc<Quantized>)>,
}

impl Group {
    /// In the order of their first layers.
    pub fn all(networks: &[Sites], wanted: Scheme) -> Vec<Self> {
        let sites: Vec<_> = (networks.iter().enumerate())
            .flat_map(|(number, sites)| sites.0.iter().map(move |site| (number, site.clone())))
            .collect();
        // Each site points to an earlier one of its group, or to itself.
        let mut parents: Vec<_> = (0..sites.len()).collect();
        let first = |parents: &[usize], at: usize| {
            let chain =
                std::iter::successors(Some(at), |&at| Some(parents[at]).filter(|&up| up != at));
            chain.last().unwrap_or(at)
        };
        let (mut by_weights, mut by_input) = (FxHashMap::default(), FxHashMap::default());
        for (at, (number, site)) in sites.iter().enumerate() {
            let input = (site.role != Role::Table).then_some((
                number,
                site.input,
                site.role == Role::Matmul,
            ));
            let of_input = input.map(|input| *by_input.entry(input).or_insert(at));
            for other in
                of_input.into_iter().chain([*by_weights.entry(site.fingerprint).or_insert(at)])
            {
                let [a, b] = [at, other].map(|at| first(&parents, at));
                parents[a.max(b)] = a.min(b);
            }
        }
        let mut members = vec![Vec::new(); sites.len()];
        sites
            .into_iter()
            .enumerate()
            .for_each(|(at, site)| members[first(&parents, at)].push(site));
        let group = |sites: Vec<(usize, Site)>| {
            let fits = |scheme: &Scheme| sites.iter().all(|(_, site)| site.takes(*scheme));
            let schemes = match sites.iter().any(|(_, site)| site.role == Role::Table) {
                true => vec![Scheme::INT8_WEIGHTS],
                false => std::iter::successors(Some(wanted), |scheme| scheme.wider())
                    .filter(fits)
                    .collect(),
            };
            (!sites.is_empty() && !schemes.is_empty()).then_some(Self {
                sites,
                schemes,
                form: None,
            })
        };
        members.into_iter().filter_map(group).collect()
    }

    /// One site for each matrix.
    fn distinct(&self) -> Vec<&Site> {
        let mut seen = std::collections::HashSet::new();
        self.sites
            .iter()
            .map(|(_, site)| site)
            .filter(|site| seen.insert(site.fingerprint))
            .collect()
    }

    /// The number of its weights.
    pub fn size(&self) -> usize {
        self.distinct().iter().map(|site| site.depth * site.width).sum()
    }

    /// A table's rows are read alone, so each weight is rounded to its nearest number, even where a
    /// matmul shares them.
    pub fn uses_statistics(&self) -> bool {
        self.sites.iter().all(|(_, site)| site.role != Role::Table)
    }

    fn has_hessian(&self) -> bool {
        let site = &self.sites[0].1;
        self.uses_statistics() && site.role == Role::Matmul && site.depth <= LARGEST_HESSIAN
    }

    /// The memory that the Hessian in [`Group::statistics`] takes.
    pub fn hessian_bytes(&self) -> usize {
        if self.has_hessian() { 4 * self.sites[0].1.depth.pow(2) } else { 0 }
    }

    /// With no sample in them yet.
    pub fn statistics(&self) -> Statistics {
        let has_integers =
            self.schemes[0].format == Format::Int8 && self.schemes[0].has_activations;
        Statistics::new(self.sites[0].1.channels(), has_integers, self.has_hessian())
    }

    /// The first few candidates, without samples.
    pub fn narrowest(&self, count: usize) -> Vec<Candidate> {
        let schemes = self.schemes.iter().copied().take(count).collect();
        Self { sites: self.sites.clone(), schemes, form: None }.candidates(None)
    }

    /// One for each scheme, or none if there are samples and they never reach the group.
    pub fn candidates(&self, statistics: Option<&Statistics>) -> Vec<Candidate> {
        let statistics = statistics.filter(|_| self.uses_statistics());
        if statistics.is_some_and(|statistics| statistics.largest() == 0.0) {
            return Vec::new();
        }
        let matrices: Vec<_> =
            self.distinct().into_iter().map(|site| (site, site.matrix())).collect();
        // Only int8 has factors, and it is a group's only scheme. So one feedback serves all.
        let feedback = std::cell::OnceCell::new();
        let candidate = |&scheme: &Scheme| {
            let activations = match scheme.has_activations {
                true => Some(ranges::choose(scheme.format, statistics?, &matrices, self.form)),
                false => None,
            };
            let factors = activations.as_ref().and_then(|chosen| chosen.factors.as_deref());
            let feedback = feedback.get_or_init(|| {
                Feedback::new(statistics?.hessian.as_ref()?, statistics?.count(), factors)
            });
            let rounder =
                Rounder { group: self, scheme, activations: &activations, statistics, feedback };
            let each = matrices.iter().map(|(site, matrix)| {
                let (quantized, noise) = rounder.quantize(site, matrix);
                ((site.fingerprint, Arc::new(quantized)), noise)
            });
            let (weights, noises): (_, Vec<f64>) = each.unzip();
            Some(Candidate { scheme, noise: noises.into_iter().sum(), weights })
        };
        self.schemes.iter().filter_map(candidate).collect()
    }
}

struct Rounder<'r> {
    group: &'r Group,
    scheme: Scheme,
    activations: &'r Option<Activations>,
    statistics: Option<&'r Statistics>,
    feedback: &'r Option<Feedback>,
}

impl Rounder<'_> {
    /// For each node that read these weights on the samples, its largest input over that of the whole group.
    fn shares(
        &self,
        weights: &Site,
        inputs: &Statistics,
        factor: &dyn Fn(usize) -> f32,
    ) -> BTreeMap<String, f32> {
        let largest = |peaks: &Vec<f32>| {
            peaks
                .iter()
                .enumerate()
                .map(|(channel, peak)| peak * factor(channel))
                .fold(0.0, f32::max)
        };
        let (of_all, mut shares) =
            (inputs.peaks.values().map(largest).fold(0.0, f32::max), BTreeMap::new());
        for (number, site) in
            self.group.sites.iter().filter(|(_, site)| site.fingerprint == weights.fingerprint)
        {
            if let Some(peak) =
                inputs.peaks.get(&(*number, site.input)).map(largest).filter(|&peak| peak > 0.0)
            {
                let share = shares.entry(site.node.to_string()).or_insert(0f32);
                *share = share.max(peak / of_all);
            }
        }
        shares
    }

    /// Also gives the squared error of the weights.
    fn quantize(&self, site: &Site, matrix: &Array2<f32>) -> (Quantized, f64) {
        let factors = self.activations.as_ref().and_then(|chosen| chosen.factors.as_deref());
        let factor = |channel: usize| factors.map_or(1.0, |factors| factors[channel]);
        let (mut weights, mut powers) = (std::borrow::Cow::Borrowed(matrix), vec![1.0; site.depth]);
        site.for_each_run(matrix, |channel, [row, first], run| {
            if factors.is_some() {
                let mut run = weights.to_mut().slice_mut(s![row, first..first + run.len()]);
                run /= factor(channel);
            }
            powers[row] = self.statistics.map_or(1.0, |inputs| inputs.mean_square(channel));
        });
        let format = self.scheme.format;
        let rounded = Rounded::new(self.scheme, &weights, &powers, self.feedback.as_ref());
        // NVFP4 kernels read blocks along a row. The builder stores a table and the matmul that is tied
        // to it once only if both have the matmul's layout.
        let is_width_first = match site.role {
            Role::Matmul => format == Format::Nvfp4,
            Role::Table => self.group.sites.iter().all(|(_, site)| site.role == Role::Table),
            Role::Convolution { .. } => true,
        };
        let (codes, scales, unit) = (
            tensor_of(&rounded.codes, format.dtype(), is_width_first),
            tensor_of(&rounded.scales, DType::Float32, is_width_first),
            rounded.unit,
        );
        // The mean of several inputs holds for none of them.
        let means = self.statistics.filter(|inputs| inputs.peaks.len() == 1);
        let mut bias_correction = vec![0.0; if means.is_some() { site.width } else { 0 }];
        let mut add_product = |matrix: &Array2<f32>, input: &dyn Fn(usize) -> f32| {
            site.for_each_run(matrix, |channel, [_, first], run| {
                let input = input(channel);
                bias_correction[first..]
                    .iter_mut()
                    .zip(run)
                    .for_each(|(sum, weight)| *sum += input * weight);
            });
        };
        let rounded = rounded.into_weights();
        if let Some(offsets) = self.activations.as_ref().and_then(|chosen| chosen.offsets.as_ref())
        {
            add_product(&rounded, &|channel| offsets[channel]);
        }
        let errors = rounded - &*weights;
        if let Some(inputs) = means {
            add_product(&errors, &|channel| -inputs.mean(channel) * factor(channel));
        }
        let (scheme, activations) = (self.scheme, self.activations.clone());
        let nodes = self.statistics.map(|inputs| self.shares(site, inputs, &factor));
        (
            Quantized {
                scheme,
                is_width_first,
                codes,
                scales,
                unit,
                activations,
                nodes,
                bias_correction,
            },
            errors.fold(0.0, |sum, &error| sum + f64::from(error).powi(2)),
        )
    }
}
