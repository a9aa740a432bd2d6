"""`auto` where settings cannot change mid-run: it pauses and resumes trials by their curves.

A Gaussian process over settings and rounds predicts each trial's final loss from every curve so
far. The next rounds go to whichever trial, paused or new, promises the most for its cost.
"""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray
from scipy import linalg, special

from fs_stepwise.optimisers.base import Problem, Search, Trial
from fs_stepwise.searchers import make_searcher
from fs_stepwise.setting import BATCH_SIZE, LR, STEPS, WEIGHT_DECAY, DROPOUT, SHAPE
from fs_stepwise.space import Space, Values

Array = NDArray[np.float64]
P=dict(first=2,lr=.25,other=1.5,t=.6,noise=.02,own=.05,prior=1.0,cost=.5,grow=2.0,final=.5,init=4,warp=1.0,near=1,reach=0.2,power=1.0)


def thaw(problem: Problem) -> Search:
    space, budget, top = problem.space, problem.budget, problem.top
    searcher = make_searcher("random", space, problem.seed)
    points: dict = {}
    def add(values):
        trial = problem.trial(values)
        if trial not in points:
            points[trial] = features(space, values)
        return trial
    for _ in range(60):
        add(searcher.ask())
    bold = {k: (space[k].upper if k in (STEPS,*SHAPE) else space[k].lower) for k in space}
    first = [add({**bold, LR: space[LR].from_unit(u)}) for u in np.linspace(1, 0, P['init'])]
    spent = P['first']*len(set(first))
    yield dict.fromkeys(first, P['first'])
    length = min(top, round(P['final']*budget))
    while spent < budget:
        seen = [t for t in points if t.losses]
        X=[];y=[];T=[]
        for t in seen:
            n=len(t.losses)
            for r in {n,*(r for r in (2,8,27) if r*1.4<n)}:
                X.append(points[t]);T.append(math.log(r)/math.log(top));y.append(math.log(max(1e-9,t.score(r))))
        X=np.array(X);T=np.array(T);y=np.array(y)
        lo=y.min();sc=max(np.quantile(y,.3)-lo,1e-3)*P['warp']
        y=np.log1p((y-lo)/sc); y=(y-y.mean())/(y.std()+1e-9)
        trials=list(points);C=np.array(list(points.values()))
        ls=np.array([P['lr'] if k==LR else P['other'] for k in space.varying]+[P['reach']])
        def ker(A,a,B,b):
            d=np.sqrt(3*(((A[:,None]-B[None])/ls)**2).sum(2)); k=(1+d)*np.exp(-d)
            dt=np.sqrt(3)*abs(a[:,None]-b[None])/P['t']; kt=(1+dt)*np.exp(-dt)
            return (k+P['own']*(d==0))*(.5+.5*kt)+1+2*(a[:,None]-.5)*(b[None]-.5)+.3*(A-.5)@(B-.5).T
        L=linalg.cholesky(ker(X,T,X,T)+P['noise']*np.eye(len(X)),lower=True)
        tt=np.full(len(C),math.log(length)/math.log(top))
        V=linalg.solve_triangular(L,ker(X,T,C,tt),lower=True);z=linalg.solve_triangular(L,y,lower=True)
        mu=V.T@z; var=1+P['own']+1+2*(tt-.5)**2+.3*((C-.5)**2).sum(1)-(V*V).sum(0); sd=np.sqrt(var.clip(1e-6))*P['prior']
        n=np.array([len(t.losses) for t in trials])
        best=min(seen,key=Trial.best)
        lead=int(np.where(n>0,mu,np.inf).argmin())
        left=budget-spent
        # the winner must still be able to finish
        finalist = trials[lead] if len(best.losses)>=length or True else best
        need=max(length-len(finalist.losses),0)
        if len(best.losses)<max(n.max(),0) and n.max()>=top and left<=top-len(best.losses)+3 and left>=top-len(best.losses):
            t,r=best,top
        elif left<=need+P['first'] :
            t,r=finalist,min(top,len(finalist.losses)+left)
        else:
            u=(mu[lead]-mu)/sd; ei=sd*(u*special.ndtr(u)+np.exp(-u*u/2)/2.5066)
            ei=ei/(np.maximum(length-n,1))**P['cost']
            ei[(n>=length)|(length-n>left)]=-1
            i=int(ei.argmax())
            if ei[i]<0:
                cand=[t for t in sorted(seen,key=Trial.best) if len(t.losses)<top]
                if not cand: return
                t=cand[0]; r=min(top,len(t.losses)+left)
            else:
                t=trials[i]; r=min(length,max(P['first'],math.ceil(n[i]*P['grow'])), n[i]+max(1,left-need) if t is not finalist else top)
        if r<=len(t.losses):
            t=min((t for t in seen if len(t.losses)<top),key=Trial.best); r=min(top,len(t.losses)+left)
        spent+=r-len(t.losses)
        yield {t:int(r)}
        for w in {trials[lead]}:
            for key in space.varying:
                for d in (-1,1):
                    add({**w.values,key:space[key].step(w.values[key],d,.3 if key==LR else .5)})


def features(space, values):
    u=[space[k].to_unit(values[k]) for k in space.varying]
    def reach(v): return math.log(v[LR]*v.get(STEPS,1)/v.get(BATCH_SIZE,1))
    lo=reach({k:space[k].upper if k==BATCH_SIZE else space[k].lower for k in space});hi=reach({k:space[k].lower if k==BATCH_SIZE else space[k].upper for k in space})
    return np.array([*u,(reach(values)-lo)/(hi-lo)])
