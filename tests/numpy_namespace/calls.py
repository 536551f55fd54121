"""Calls that must give what NumPy's do, each with the kinds of dtype to try. A line holds several, apart by "; ".

`a` and `b` have one shape, of one to three axes. `m` is a matrix, `s` an invertible one, `v` and `w` are vectors of any
lengths, and `u` is one as long as `v`. `mask` is bools like `a`, `i` positions in `v`, and `ax` an axis of `a`.
"""

ANY = """
np.array(a); np.array([v, u]); np.array([[1, 0], [v[0], 2]]); np.array(v, ndmin=3); np.asarray(a, complex); np.copy(a)
np.asfortranarray(a).ravel("F"); np.ascontiguousarray(a.T); np.zeros_like(a); np.ones_like(a, int); np.full_like(a, 1)
np.full((2, len(v)), v); np.diag(v, 1); np.diag(m, -1); np.diagflat(m); np.diagonal(m, 1); np.trace(m); np.tril(m, 1)
np.triu(v); np.meshgrid(v, w); np.meshgrid(v, w, u, indexing="ij", sparse=True); np.reshape(a, (-1, 1), "F")
np.ravel(a, "F"); np.transpose(a); np.swapaxes(a, 0, ax); np.moveaxis(a, ax, 0); np.rollaxis(a, ax, a.ndim)
np.expand_dims(a, (0, -1)); np.squeeze(a); np.atleast_2d(v, v[0]); np.atleast_3d(a); np.broadcast_arrays(v[:, None], w)
np.flip(a, ax); np.fliplr(m); np.flipud(m); np.rot90(m); np.rot90(m, 2); np.rot90(m, -1); np.roll(a, 2, ax)
np.tile(a, (2, 1)); np.repeat(a, 2); np.repeat(v, np.arange(len(v))); np.concatenate([a, b], ax); np.concatenate(m)
np.concatenate([a, v], None, dtype=complex); np.stack([a, b], -1); np.vstack([v, u]); np.hstack([v, 1, w])
np.dstack([a, b]); np.column_stack([v, u]); np.block([[m, m], [m, m]]); np.array_split(a, 3, ax); np.split(v, [1, 3])
np.hsplit(m, [1]); np.vsplit(m, 1); np.append(a, v); np.append(a, b, ax); np.delete(v, i); np.delete(a, -1, ax)
np.delete(v, slice(1, None, 2)); np.insert(v, i, 1); np.insert(m, 1, m[:, 0], 1); np.insert(v, [-1], w)
np.resize(a, (3, 5)); np.trim_zeros(v); np.pad(a, 2); np.pad(a, (1, 5), "reflect"); np.pad(a, 3, "wrap")
np.pad(v, (1, 2), constant_values=(1, 0)); np.take(a, [0, -1], ax); np.take(v, [9, -9], mode="wrap")
np.take(v, [9, -9], mode="clip"); np.take(v, i); np.take_along_axis(a, np.argsort(mask, ax, stable=True), ax)
np.compress([True], a, ax); np.extract(mask, a); np.choose(mask * 1, [a, b]); np.choose(i, [v[0], 1], mode="wrap")
np.select([mask, a == b], [a, 1]); np.where(mask, a, 0); np.where(a); np.argwhere(a); np.flatnonzero(a)
np.count_nonzero(a, ax); np.r_[v, 1, 0:3, w]; np.c_[v, u]; np.r_["0,2", v, u]; m[np.ix_([0], [-1, 0])]; a.flat[::2]
np.sum(a); np.sum(a, ax, where=mask, initial=1); np.sum(a, ax, complex, None, True); np.prod(a, ax); np.any(a, ax)
np.all(a, where=mask); np.cumsum(a); np.cumprod(a, ax); np.mean(a, ax); np.mean(a, where=mask); np.nansum(a, ax)
np.nanprod(a); np.nancumsum(a, ax); np.nanmean(a, ax); a.sum(ax, where=mask); a.mean(where=mask); np.real(a); np.imag(a)
np.isreal(a); np.iscomplex(a); np.array_equal(a, a, equal_nan=True); np.array_equal(a, b); np.array_equiv(v, v[None])
np.isin(a, v); np.isin(a, v, invert=True); np.nan_to_num(a); np.nan_to_num(a, nan=1, posinf=2); np.shape(a)
np.size(a, ax); np.lib.stride_tricks.sliding_window_view(a, 1, ax)
np.lib.stride_tricks.sliding_window_view(np.tile(m, (2, 2)), (2, 2)); np.logical_xor.reduce(a, ax)
np.logical_or.accumulate(a, ax); np.add(a, b, where=mask, out=np.ones_like(a)); np.multiply(a, b, dtype=complex)
np.equal.outer(v, w); np.apply_along_axis(np.cumsum, ax, a); np.apply_over_axes(np.sum, a, [0])
"""
ORDERED = """
np.max(a, ax); np.min(a, where=mask, initial=1); np.amax(a, keepdims=True); np.argmax(a, ax); np.argmin(a)
np.nanmax(a, ax); np.nanmin(a); np.nanargmax(a, ax); np.sort(a, ax); np.sort(a, None); np.argsort(a, ax, "stable")
np.lexsort((a, b), ax); np.partition(v, 0)[0]; v[np.argpartition(v, -1)[-1]]; np.searchsorted(np.sort(v), a, "right")
np.unique(a, True, True, True); np.unique(a, equal_nan=False); np.unique(mask, True, True, True, ax)
np.unique_counts(a); np.union1d(a, v); np.intersect1d(a, v, return_indices=True); np.setdiff1d(a, v); np.setxor1d(a, v)
np.fmax(a, b); np.fmin(a, 1); np.maximum.accumulate(a, ax); np.fmin.reduce(a, ax); np.clip(a, b, 1)
np.clip(a, None, 0.5); np.clip(a, min=1); np.isposinf(a); np.isneginf(a); np.isclose(a, b, 0.5)
np.allclose(a, a, equal_nan=True); np.diff(a, 1, ax); np.median(a); np.median(a, ax, keepdims=True); np.nanmedian(a, ax)
np.digitize(a, [-1, 0, 1]); np.digitize(a, [2, 0], True)
"""
REAL = """
np.ptp(a, ax); np.fmod(a, b); np.fmod(a, 3); np.cbrt(a); np.fabs(a); np.rint(a); np.fix(a); np.round(a * 7, -1)
np.exp2(a); np.deg2rad(a); np.degrees(a); np.heaviside(a, b); np.spacing(a); np.modf(a); np.frexp(a); np.ldexp(a, 3)
np.ldexp(a, -1060); np.logaddexp2(a, b); np.float_power(a, 2); np.hypot.reduce(a, ax); np.subtract.reduce(a, ax)
np.divide.accumulate(a, ax); np.subtract.reduce(a, ax, initial=1); np.add.reduceat(v, i % len(v))
np.subtract.outer(v, w); np.ediff1d(a, to_begin=v); np.var(a, ax, ddof=1); np.std(a, where=mask)
np.var(a, ax, mean=np.mean(a, ax, keepdims=True)); np.nanvar(a, ax, ddof=1); np.nanstd(a, keepdims=True)
np.average(a, ax); np.average(a, ax, mask + 1, True); np.sinc(a); np.angle(a, True); np.interp(a, [-1, 0, 2], [3, 1, 5])
np.interp(a, np.arange(len(v)), v, -1, 9); np.interp(a, [3, 0], [1, 2], period=4); np.trapezoid(a, axis=ax)
np.trapezoid(v, u); np.histogram(a, [-1, 0, 0.5, 8]); np.histogram(a, 3, (-1, 2), weights=mask * 2.5)
np.piecewise(a, [a < 0, mask], [np.abs, 1, lambda x: x * 2]); np.vectorize(lambda x: x if x > 0 else x * 2)(a)
"""
METHODS = (
    "inverted_cdf averaged_inverted_cdf closest_observation interpolated_inverted_cdf hazen weibull linear "
    "median_unbiased normal_unbiased lower higher midpoint nearest"
)
FINITE_REAL = """
np.percentile(a, 30); np.quantile(a, [[0, 1]], ax, keepdims=True); np.quantile(a, 1); np.divmod(a, b + 20); np.i0(a)
np.quantile(a, [0, 0.3, 1], ax, method="inverted_cdf", weights=mask + 1); np.histogram(a); np.histogram(a, density=True)
np.histogram2d(v, u, (2, 3)); np.histogramdd(m, 2, density=True); np.unwrap(a * 3, axis=ax); np.unwrap(a, period=4)
np.pad(a, (1, 2), "mean"); np.pad(a, 2, "median", stat_length=2); np.pad(a, 1, "maximum"); np.pad(a, 1, "minimum")
np.pad(a * 1.0, 2, "linear_ramp", end_values=(3, 1)); np.pad(v * 1.0, (1, 9), "reflect", reflect_type="odd")
np.pad(v * 1.0, 7, "symmetric", reflect_type="odd"); np.linspace(v, u, 4, axis=1); np.linspace(0, v[0], 3, False, True)
np.logspace(v, 1, 3, base=2); np.geomspace(abs(v) + 1, 50, 4)
np.gradient(np.tile(a, 3) * 1.0, 2, axis=-1, edge_order=2)
np.gradient(np.tile(v, 3), np.arange(3 * len(v)) ** 2, edge_order=2); np.gradient(np.tile(m, (2, 2)))
np.polyfit(np.arange(6), np.resize(v, 6), 2, cov=True); np.polydiv(v, [2, 1])
np.sort_complex(np.roots([1, v[0] / 7, 9, 0]))
"""
FINITE_REAL += "; ".join(
    f"np.histogram_bin_edges(a, {rule!r})" for rule in ["auto", "fd", "doane", "scott", "rice", "sturges", "sqrt"]
)
for method in METHODS.split():
    FINITE_REAL += f"\nnp.quantile(a, [0, 0.1, 0.25, 0.5, 0.8, 1], ax, method={method!r})"
    FINITE_REAL += f"; np.nanpercentile(np.where(mask, a, np.nan), [0, 25, 50, 90], ax, method={method!r})"
FINITE = """
np.dot(m, m.T); np.dot(a, 2); np.vdot(a, b); np.inner(v, u); np.outer(a, v); np.kron(m, v); np.matmul(m.T, m)
np.vecdot(a, b); np.tensordot(a, b, a.ndim); np.einsum("ij,kj->ik", m, m); np.einsum(m, [0, 1], [1]); np.matvec(m, m[0])
np.vecmat(m[:, 0], m); np.cross(np.resize(a, (2, 3)), [1, 2, 3], axisc=0); np.convolve(v, w); np.convolve(v, w, "same")
np.convolve(v, w, "valid"); np.correlate(v, w); np.correlate(v, w, "same"); np.correlate(v, w, "full"); np.vander(v, 3)
np.vander(v, increasing=True); np.polyval(v, a); np.polyadd(v, w); np.polysub(v, w); np.polymul(v, w); np.polyder(v)
np.polyint(v, 2, [1, 2]); np.poly(v); np.cov(np.tile(m, 2)); np.cov(v, u, bias=True)
np.cov(np.resize(a, (4, 2)), rowvar=False, fweights=[1, 2, 1, 1], aweights=[1, 0.5, 2, 1]); np.corrcoef(s, s[::-1] + 1j)
np.var(a, ax); np.real_if_close(a); np.fft.fft(a, 5, ax); np.fft.ifft2(m); np.fft.fftn(a, norm="ortho")
np.fft.rfft2(m.real); np.fft.irfft(v, 6); np.fft.hfft(v, 4); np.fft.fftshift(a); np.linalg.norm(a); np.linalg.norm(m, 1)
np.linalg.norm(a, np.inf, ax); np.linalg.det(s); np.linalg.slogdet(s); np.linalg.inv(s); np.linalg.solve(s, s[0])
np.linalg.matrix_power(s, -2); np.linalg.cholesky(s @ s.T.conj()); abs(np.linalg.qr(s, "r"))
np.linalg.svd(m, compute_uv=False); np.linalg.eigvalsh(s, "U"); np.linalg.eigh(s).eigenvalues
np.sort(np.linalg.eigvals(np.triu(s))); np.linalg.pinv(s)
np.linalg.lstsq(np.vstack([s, s + 1]), np.resize(v, 2 * len(s))); np.linalg.lstsq(np.hstack([s, s]), s)
np.linalg.matrix_rank(s); np.linalg.matrix_rank(s, 15); np.linalg.cond(s); np.linalg.cond(s, 1)
np.linalg.multi_dot([m[:, 0], m, m.T, m]); np.linalg.tensorinv(s, 1); np.linalg.tensorsolve(s, s[0])
"""
INTEGER = """
np.gcd(a, b); np.lcm(a, 6); np.gcd.reduce(a, ax); np.bitwise_and.reduce(a, ax, where=mask)
np.bitwise_xor.accumulate(a, ax); np.bincount(abs(v)); np.bincount(abs(v), u, 12); np.unravel_index(abs(v), (3, 4), "F")
np.unravel_index(5, (3, 4)); np.ravel_multi_index((v, u), (3, 4), ("wrap", "clip")); np.left_shift(a, 1); np.invert(a)
np.floor(a)
"""
NO_INPUT = """
np.zeros((2, 3), order="F"); np.ones(2, np.int8); np.arange(5); np.arange(stop=3); np.arange(1, 2, 0.25, np.float32)
np.linspace(0, 1); np.linspace(-1, 8, 5, dtype=int); np.linspace(2, 3, 5, retstep=True); np.logspace(0, 2, 3)
np.geomspace(-1, -1000, 4); np.eye(2, 3, 1); np.identity(2, bool); np.tri(3, 4, -1); np.indices((2, 3))
np.indices((2, 3), sparse=True); np.fromfunction(np.subtract, (2, 3)); np.fromiter(range(3), float)
np.frombuffer(b"ab", np.uint8); np.mgrid[0:2, 0:1:3j]; np.ogrid[:2, 1:4]; np.mgrid[1:3]; np.diag_indices(2, 3)
np.tril_indices(4, -1); np.tril_indices(2, 1, 5); np.triu_indices(4, 1); np.triu_indices(5, -2, 3)
np.mask_indices(3, np.triu, 1); np.hanning(5); np.hamming(4); np.blackman(5); np.bartlett(1); np.kaiser(6, 3)
np.fft.fftfreq(5, 0.5); np.fft.rfftfreq(4); np.float32([1, 2]); np.sqrt(2); np.prod((2, 3))
np.histogram_bin_edges(np.arange(200) ** 2, "stone"); np.linalg.eig([[0, 1], [-1, 0]])[0]
np.linalg.cond(np.ones((2, 2)), 1)
"""
WRITES = """
np.put(a, [0, -1], v); np.put(a, [99], 1, "wrap"); np.putmask(a, mask, v); np.place(a, mask, v); np.fill_diagonal(m, v)
np.fill_diagonal(m, 1, True); np.copyto(a, b, where=mask); np.copyto(a, 1)
np.put_along_axis(a, np.argmax(b, ax, keepdims=True), 1, ax); np.add.at(v, i, 1); np.add.at(m, (i % len(m), 0), v[i])
np.maximum.at(v, i, i.astype(v.dtype)); np.subtract.at(v, i, u[i]); np.negative.at(v, i)
np.multiply.at(a, ([0, 0],), 2); np.add(a, b, a); np.multiply(a[0], 2, out=b); np.square(v, out=u[::-1])
np.sum(m, 0, out=m[0]); np.cumsum(v, out=u); np.clip(a, 0, 1, out=a); np.dot(s, s, out=s); np.nan_to_num(a, copy=False)
a.flat.__setitem__(slice(1, None), v); a.sort(ax); np.split(v, [1])[1].fill(0); np.atleast_2d(v).fill(1)
np.rot90(m)[0].fill(1); np.reshape(a, -1).fill(1); np.ravel(m.T).fill(1); np.asarray(a).fill(1); np.array(a).fill(1)
np.median(m, 0, out=m[0])
"""


def calls_in(text):
    return [call for line in text.strip().splitlines() for call in line.split("; ")]


# With the kinds of dtype, and whether infinities and NaNs are among the elements.
GROUPS = [(ANY, "biufc", True), (ORDERED, "biuf", True), (REAL, "iuf", True), (FINITE_REAL, "if", False)]
GROUPS += [(FINITE, "ifc", False), (INTEGER, "iu", False), (WRITES, "iuf", False)]
CALLS = {call: (kinds, special) for text, kinds, special in GROUPS for call in calls_in(text)}
